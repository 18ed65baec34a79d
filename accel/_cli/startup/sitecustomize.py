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


def _run_the_shadowed_sitecustomize() -> None:
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).parent.resolve()]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "_ACCEL_RUN" in os.environ and importlib.util.find_spec("wrapt"):  # another Python may be without it
        importlib.import_module("_accel_run").Process(json.loads(os.environ["_ACCEL_RUN"])).start()
    _run_the_shadowed_sitecustomize()
