"""Fused kernels that speed up Qwen3-VL and related models on CUDA, Ascend NPU and CPU.

Importing accel patches nothing. Call `patch_all` once, use transformers as usual, and print `status` to see what was
fused.

Example::

    import accel

    accel.patch_all()
    ...  # load a model, then train it or generate
    print(accel.status())
"""

from accel._support import _import_torch  # noqa: F401  (must come before anything imports torch)

# isort: split
from accel import batching, flops, ops, parallel, plugin, reuse, speculation
from accel._api._patch_all import patch_all, reset_status, status, unpatch_all
from accel._api._status import Status
from accel._loss._logprobs import token_logprobs
from accel._models._vllm_weights import vllm_weights
from accel._registry._hooks import Backend, Patch, hookimpl
from accel._registry._kernel import Kernel
from accel._version import VERSION

__version__ = VERSION
__all__ = [
    "Backend",
    "Kernel",
    "Patch",
    "Status",
    "batching",
    "flops",
    "hookimpl",
    "ops",
    "parallel",
    "patch_all",
    "plugin",
    "reset_status",
    "reuse",
    "speculation",
    "status",
    "token_logprobs",
    "unpatch_all",
    "vllm_weights",
]
del VERSION
