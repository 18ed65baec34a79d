"""The real patches of verl, ms-swift and Liger, each loaded anew and undone, which none of them can do itself."""

import contextlib
import importlib
import importlib.util
import logging
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
from torch import nn

import accel
from accel._models._families import FAMILIES

VERL, SWIFT = "verl.models.transformers.npu_patch", "swift.model.npu_patch.model"


@contextlib.contextmanager
def undone():
    """What is done inside to the modules and classes of the families."""
    installed = [each for each in FAMILIES if importlib.util.find_spec(f"transformers.models.{each.model_type}")]
    modules = [importlib.import_module(family.module) for family in installed if "qwen4" not in family.model_type]
    classes = [
        v for module in modules for v in vars(module).values() if isinstance(v, type) and issubclass(v, nn.Module)
    ]
    saved = {owner: dict(vars(owner)) for owner in (*modules, *classes)}
    try:
        yield
    finally:
        accel.unpatch_all()
        for owner, attributes in saved.items():
            for name, value in attributes.items():
                if vars(owner).get(name) is not value and not name.startswith("_accel_"):
                    setattr(owner, name, value)


@contextlib.contextmanager
def importable(name, folder, edit=None):
    """A copy of the module's folder, without the packages around it, which need Ray or a whole trainer's stack."""
    package, *inner, file = name.split(".")
    found = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    source = Path(found.origin).parent.joinpath(*inner)
    for each in {file, "utils"} if package == "swift" else {file}:
        shutil.copy(source / f"{each}.py", folder)
    if edit:
        copy = folder / f"{file}.py"
        assert edit[0] in copy.read_text()
        copy.write_text(copy.read_text().replace(*edit))
    before = {key: value for key, value in sys.modules.items() if key.partition(".")[0] == package}
    for key in before:
        del sys.modules[key]
    parents = [".".join([package, *inner[:depth]]) for depth in range(len(inner) + 1)]
    for parent in [*parents, f"{package}.utils", f"{package}.utils.logger"]:
        sys.modules[parent] = ModuleType(parent)
        vars(sys.modules[parent]).update(__path__=[str(folder)], get_logger=logging.getLogger)
    try:
        yield
    finally:
        for key in [key for key in sys.modules if key.partition(".")[0] == package]:
            del sys.modules[key]
        sys.modules.update(before)


def apply_npu_patch(name):
    module = importlib.import_module(name)
    if name == SWIFT:
        # That changes transformers' search for a library, which is no part of a model.
        module._patch_transformers_flash_linear_attention_available_for_npu = lambda: None
        module.apply_patch()
    elif hasattr(module, "NPU_PATCHES"):  # older releases patch when they are imported
        for model_type, patch in module.NPU_PATCHES.items():
            if model_type != "qwen3_next" and importlib.util.find_spec(f"transformers.models.{model_type}"):
                patch()
    return module


def losses():
    """What `status()` lists as not fused, as `(name, cause)`."""
    status, harmless = accel.status(), ("no gain", "absent", "not asked for", "switched off")
    entries = [*(patch for patch in status.patches if patch.state == "skipped"), *status.fallbacks]
    return {(each.name, each.cause) for each in entries if each.cause not in harmless}


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "accel"]
