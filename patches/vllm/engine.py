"""What the other vLLM patches rest on: the compile cache's key, the status call, and who serves which layer."""

import dataclasses
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

import accel
from accel._api import _vllm
from accel._dispatch._context import PLAIN_TYPES
from accel._dispatch._select import switched_off
from accel._registry._discovery import registry
from accel._splicing import _patching
from accel._splicing._patching import forces_vllm
from accel._splicing._splice import Splice, rewrite, splice
from accel._support._log import Unavailable, note_fallback, warn_once

_VARIABLES = (_vllm.OPTIONS, "ACCEL_VLLM", "ACCEL_SKIP", "ACCEL_DISABLE")
_LAYERS = ("RMSNorm", "SiluAndMul", "MRotaryEmbedding", "ApplyRotaryEmb")

leading_to_ops: set[Callable[..., Any]] = set()  # each `forward_native` that is patched just now
_inductor = True  # whether it compiles the model; assumed until a layer is built
_envs: ModuleType | None = None


def join_cache_key(envs: ModuleType) -> Callable[[], None]:
    """A warm cache ignores a new patch and keeps running a removed one, but vLLM hashes its variables.

    They are also the variables that it copies to Ray workers.
    """
    global _envs
    _envs = envs
    if not hasattr(envs, "compile_factors"):
        raise Unavailable("compile_factors is missing from this release")
    variables = envs.environment_variables
    variables.update(dict.fromkeys(_VARIABLES, _cache_key))
    if "accel" not in os.environ.get("VLLM_PLUGINS", "accel").split(","):
        warn_once("VLLM_PLUGINS does not list accel, so the workers that vLLM spawns will run unpatched")

    def undo() -> None:
        for name in _VARIABLES:
            variables.pop(name, None)

    return undo


def _cache_key() -> str:
    patches = [f"{patch.name}:{patch.module}" for patch in _patching.applied() if patch.module.startswith("vllm")]
    backends = [backend.name for backend in registry().backends if backend.name not in switched_off().backends]
    return repr([accel.__version__, sorted(patches), forces_vllm(), backends, sorted(switched_off().ops)])


def require_cache_key() -> None:
    if _vllm.OPTIONS not in getattr(sys.modules.get("vllm.envs"), "environment_variables", ()):
        raise Unavailable("accel is not in the key of vLLM's compile cache, which could replay other code")


def answer_status(module: ModuleType) -> Callable[[], None]:
    """For `llm.collective_rpc("accel_status")`. A name and a dict travel without vLLM's pickling."""

    def accel_status(worker: object) -> dict[str, Any]:
        return dataclasses.asdict(accel.status())

    worker = module.WorkerBase
    worker.accel_status = accel_status
    return lambda: delattr(worker, "accel_status")


def note_what_is_fused(module: ModuleType) -> Splice:
    """As each layer is built, since with a warm compile cache its Python never runs again."""
    current_config = sys.modules["vllm.config"].get_current_vllm_config_or_none

    def note(layer: Any) -> None:
        global _inductor
        if (config := current_config()) is None:  # a layer built in the middle of a forward
            return
        _inductor = config.compilation_config.backend == "inductor"
        kind = next((base.__name__ for base in type(layer).__mro__ if base.__name__ in _LAYERS), None)
        if kind and not forces_vllm() and (owner := _owner(kind, layer._forward_method, config)):
            note_fallback(kind, "", f"left to {owner}")

    return rewrite(
        module,
        "CustomOp.__init__",
        pattern="self._forward_method = self.dispatch_forward(compile_native=compile_native)",
        template="""
            ...
            note_owner(self)
        """,
        helpers={"note_owner": note},
    )


def _owner(kind: str, method: Callable[..., Any], config: Any) -> str | None:
    package, name = method.__module__.partition(".")[0], method.__qualname__
    providers = getattr(getattr(config.kernel_config, "ir_op_priority", None), "rms_norm", None) or ["native"]
    if is_batch_invariant():
        return "vllm, since VLLM_BATCH_INVARIANT is set"
    if kind == "RMSNorm" and package == "vllm" and providers[0] != "native":
        return f"vllm's provider {providers[0]}"
    if not name.endswith(("forward_native", "forward_cpu")):
        return f"{package}'s {name}, unless that falls back to plain PyTorch"
    return "Inductor, wherever it compiles" if _inductor and config.compilation_config.mode else None


def allow_force(module: ModuleType) -> Splice:
    """The ops are spliced into `forward_native`, so forcing them is running that in place of a vendor's method."""
    return splice(
        module,
        "CustomOp.forward",
        pattern="return self._forward_method(*args, **kwargs)",
        guard="is_forced(self, args)",
        fused="return self.forward_native(*args, **kwargs)",
        helpers={"is_forced": _is_forced},
    )


def _is_forced(layer: Any, args: tuple[Any, ...]) -> bool:
    if not (forces_vllm() and type(layer).forward_native in leading_to_ops):
        return False
    # vllm-ascend's methods take more than `forward_native` does: a norm's bias, a longer residual, or no key.
    has_bias = getattr(layer, "bias", None) is not None
    odd_residual = len(args) == 2 and args[1] is not None and args[1].shape != args[0].shape
    lacks_key = len(args) == 3 and args[2] is None
    return not (has_bias or odd_residual or lacks_key)


def is_batch_invariant() -> bool:
    """Then vLLM picks kernels whose results do not depend on the rest of the batch, which ours do not promise."""
    return bool(getattr(_envs, "VLLM_BATCH_INVARIANT", False))


def is_ours(x: Tensor) -> bool:
    """Whether plain PyTorch should give way to an op. Under Inductor, an opaque kernel would block its fusions."""
    is_left_to_vllm = (_inductor and is_dynamo_compiling()) or is_batch_invariant()
    return type(x) in PLAIN_TYPES and (not is_left_to_vllm or forces_vllm())
