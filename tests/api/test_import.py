"""What importing and patching do to a fresh process."""

import pytest

from helpers import on_demand, run_python


def test_nothing_heavy_is_imported_and_no_driver_is_touched():
    run_python("""
        import os, sys, threading, torch

        def forbidden(*args):
            raise SystemExit("a driver was touched")

        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = forbidden
        modules, environment = set(sys.modules), dict(os.environ)
        import accel
        status = accel.patch_all()

        added = set(sys.modules) - modules
        packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
        assert packages <= {"accel", "pluggy", "wrapt"}, packages
        waiting = {part.name for part in status.patches + status.backends if part.state != "pending"}
        assert waiting == {"fused_loss", "mixed_batches", "compact", "keep_groups", "reuse", "uint8_pixels"}
        assert threading.active_count() == 1
        accel.unpatch_all()
        assert environment == dict(os.environ)
    """)


def test_importing_accel_first_leaves_the_environment_alone():
    run_python("import os, accel; assert 'TORCH_DEVICE_BACKEND_AUTOLOAD' not in os.environ")


def test_without_torch_the_message_says_what_to_do():
    out, _ = run_python("""
        import importlib.util
        importlib.util.find_spec = lambda name: None
        try:
            import accel
        except ImportError as error:
            print(error)
    """)
    assert "Install the build for your device" in out


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("patch dense patch moe", "True True"),
        on_demand("patch unpatch dense moe", "False False"),
        on_demand("patch dense unpatch moe patch", "True True"),
        on_demand("patch dense moe reload patch", "True True"),
    ],
)
def test_any_order_of_importing_and_patching(steps, expected):
    out, _ = run_python(f"""
        import importlib, inspect, sys, accel

        names = ["transformers.models.%s.modeling_%s" % (n, n) for n in ("qwen3_vl", "qwen3_vl_moe")]
        actions = dict(
            patch=lambda: accel.patch_all(strict=True),
            unpatch=accel.unpatch_all,
            dense=lambda: importlib.import_module(names[0]),
            moe=lambda: importlib.import_module(names[1]),
            reload=lambda: importlib.reload(sys.modules[names[0]]),
        )
        for step in {steps!r}.split():
            actions[step]()
        codes = [inspect.unwrap(sys.modules[name].apply_rotary_pos_emb_vision).__code__ for name in names]
        print(*(any(name.startswith("_accel_rotate") for name in code.co_names) for code in codes))
    """)
    assert out.splitlines()[-1] == expected
