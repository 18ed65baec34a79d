"""Python imports this as it starts, in each process under `accel run`.

accel is imported only when a package that it patches is. So a script can still set variables before torch
loads, and a process that runs no model pays nothing.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType


def _run_the_shadowed_sitecustomize() -> None:
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).parent.resolve()]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _import_accel(package: ModuleType) -> None:
    if "accel" in sys.modules or importlib.util.find_spec("accel"):
        importlib.import_module("accel")
    else:
        print(f"accel: {package.__name__} is not patched: accel is not installed for {sys.executable}", file=sys.stderr)


def _patch_on_import() -> None:
    from wrapt import register_post_import_hook

    request = json.loads(os.environ["_ACCEL_RUN"])
    # If the script imports accel first, this still comes before its own calls, which therefore hold.
    register_post_import_hook(lambda accel: accel.patch_all(**request["options"]), "accel")
    for package in request["packages"]:
        register_post_import_hook(_import_accel, package)


if __name__ == "sitecustomize":
    if "_ACCEL_RUN" in os.environ and importlib.util.find_spec("wrapt"):  # another Python may be without it
        _patch_on_import()
    _run_the_shadowed_sitecustomize()
