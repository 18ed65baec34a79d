"""What a process with GPUs does beside its main job: use a second one, and fork a data loader's worker."""

import pytest

from helpers import run_python

pytestmark = [pytest.mark.rig("cuda"), pytest.mark.on_demand]


def test_a_kernel_runs_on_its_tensors_gpu(driver):
    code = """
        import accel, torch
        from rigs.cuda import driver

        x, weight = torch.randn(3, 64), torch.randn(64)
        expected = torch.nn.functional.rms_norm(x, [64], weight, 1e-6)
        for device in ("cuda:1", "cuda:0", "cuda:1"):
            before = driver.count("norm_forward")
            result = accel.ops.rms_norm(x.to(device), weight.to(device), 1e-6)
            torch.testing.assert_close(result, expected.to(device))
        print(driver.count("norm_forward") - before, torch.cuda.current_device(), len(accel.status().fallbacks))
    """
    assert run_python(code, RIG_GPUS=2)[0].split() == ["1", "0", "0"]


def test_a_child_that_is_forked_after_patching_can_use_the_gpu():
    code = """
        import accel, os, torch

        accel.patch_all()
        accel.status()
        if not os.fork():
            print(torch.ones(2, device="cuda").sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code)[0].split() == ["2.0"]
