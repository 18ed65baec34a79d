"""`cuda:0` without a GPU: the real CUDA build of PyTorch, and Triton's compiler and launcher, on a stand-in driver.

    python tests/rigs/cuda_device.py COMMAND...     # with the rig in each of its Python processes

RIG_SM names the architecture: 75, 80, 86, 89, 90 (the default) or 100. RIG_GPUS is the number of GPUs. With RIG_DRY=1
no activations are computed, so that a whole model runs in little memory, with the real allocator's peaks.

The driver (cuda/*.cpp) keeps memory, streams and graphs, and runs no kernel. The CPU computes ATen's operators
(cuda/operators.cpp), and Triton's interpreter the Triton kernels (cuda/triton_kernels.py).
"""

import functools
import importlib
import os
import sys
from pathlib import Path

import wrapt

TESTS = Path(__file__).absolute().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(TESTS)

from rigs.cuda import build  # noqa: E402

STARTUP = str(build.HERE / "startup")


def environment():
    """The variables with which a process has the rig."""
    paths = [STARTUP, str(TESTS), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "TRITON_LIBCUDA_PATH": str(build.libraries()[0].parent),
        # What is compiled or tuned here must not reach a real GPU.
        "TRITON_CACHE_DIR": str(build.FOLDER / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(build.FOLDER / "inductor"),
        "USE_PYTORCH_KERNEL_CACHE": "0",
        # Inductor's kernels have to go through Triton's launcher, in the process that runs them.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


@functools.cache
def install():
    """For this process and those that it starts. Neither PyTorch nor Triton is imported for it."""
    os.environ.update(environment())
    driver = importlib.import_module("rigs.cuda.driver")
    wrapt.register_post_import_hook(lambda _: importlib.import_module("rigs.cuda.aten"), "torch")
    wrapt.register_post_import_hook(lambda _: importlib.import_module("rigs.cuda.triton_kernels"), "triton")
    wrapt.register_post_import_hook(lambda _: importlib.import_module("rigs.cuda.bitsandbytes_ops"), "bitsandbytes")
    if driver.DRY:  # there are no results for the first-use check or a benchmark to compare
        wrapt.register_post_import_hook(_finding_nothing("compare"), "accel._dispatch._verify")
        wrapt.register_post_import_hook(_finding_nothing("sample"), "accel.benchmarks.runner.turn")


def _finding_nothing(function):
    def replace(module):
        assert hasattr(module, function)
        setattr(module, function, lambda *args, **kwargs: [])

    return replace


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
