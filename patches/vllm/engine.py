"""What the other vLLM patches rest on: the compile cache's key, the status call, and who serves which layer."""

import dataclasses
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    PLAIN_TYPES,
    Groundwork,
    applied,
    assign,
    registry,
    source_digest,
    status,
    switched_off,
    variable,
    vllm_workers,
    warn_once,
)
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, rewrite, splice

MODELS, LAYERS = "vllm.model_executor.models", "vllm.model_executor.layers"
_VARIABLES = (vllm_workers.OPTIONS, "ACCEL_VLLM", "ACCEL_SKIP", "ACCEL_DISABLE")
_UNPATCHED = ("GemmaRMSNorm", "RMSNormGated")  # Qwen3.5's norms, which even `force` leaves
_KINDS = ("RMSNorm", "SiluAndMul", "MRotaryEmbedding", "ApplyRotaryEmb", *_UNPATCHED)
BATCH_INVARIANT = Refusal("no gain", "vLLM's batch-invariant mode", "picks its own kernels (VLLM_BATCH_INVARIANT)")

leading_to_ops: dict[Callable[..., Any], bool] = {}  # each `forward_native` that is patched just now


@dataclass
class _Engine:
    """What this process's vLLM has shown of itself."""

    envs: ModuleType | None = None
    has_inductor: bool = True  # assumed until a layer is built


_engine = _Engine()


def vllm_patch(name: str, module: str, apply: Callable[[ModuleType], object], *ops: str, label: str = "") -> Patch:
    """One that is applied only if the compile cache will know of it."""

    def once_in_the_cache_key(loaded: ModuleType) -> object:
        if vllm_workers.OPTIONS not in getattr(sys.modules.get("vllm.envs"), "environment_variables", ()):
            raise Unavailable(
                Refusal(
                    "unsupported",
                    "vLLM's compile cache",
                    "does not include accel's options in its key, so it could run stale code",
                )
            )
        return apply(loaded)

    return Patch(name, module, once_in_the_cache_key, ops=ops, label=label)


def forces_vllm() -> bool:
    return variable("ACCEL_VLLM") == "force"


def _join_cache_key(envs: ModuleType) -> None:
    """A warm cache ignores a new patch and keeps running a removed one, but vLLM hashes its variables.

    They are also the variables that it copies to Ray workers.
    """
    _engine.envs = envs
    if not hasattr(envs, "compile_factors"):
        raise Unavailable(Refusal("replaced", "compile_factors", "is missing from this release"))
    for name in _VARIABLES:
        assign(envs.environment_variables, name, _cache_key)
    if "accel" not in os.environ.get("VLLM_PLUGINS", "accel").split(","):
        warn_once(
            "VLLM_PLUGINS does not list accel, so the workers that vLLM spawns will run unpatched. Add accel to it"
        )


def _cache_key() -> str:
    patches = [f"{patch.name}:{patch.module}" for patch in applied() if patch.module.startswith("vllm")]
    backends = [backend.name for backend in registry().backends if backend.name not in switched_off().backends]
    return repr([source_digest(), sorted(patches), forces_vllm(), backends, sorted(switched_off().ops)])


def _answer_status(module: ModuleType) -> Callable[[], None]:
    """For `llm.collective_rpc("accel_status")`. A name and a dict travel without vLLM's pickling."""

    def accel_status(worker: object) -> dict[str, Any]:
        return dataclasses.asdict(status())

    worker = module.WorkerBase
    worker.accel_status = accel_status
    return lambda: delattr(worker, "accel_status")


def _note_what_is_fused(module: ModuleType) -> None:
    """As each layer is built, since with a warm compile cache its Python never runs again."""
    current_config = sys.modules["vllm.config"].get_current_vllm_config_or_none

    def note(layer: Any) -> None:
        if (config := current_config()) is None:  # a layer built in the middle of a forward
            return
        _engine.has_inductor = config.compilation_config.backend == "inductor"
        kind = next((base.__name__ for base in type(layer).__mro__ if base.__name__ in _KINDS), None)
        if kind in _UNPATCHED:
            owner = type(layer).__module__.partition(".")[0]
            note_refusal(kind, Refusal("unsupported", f"{owner}'s {type(layer).__name__}", "has no patch in accel"))
        elif kind and not forces_vllm() and (refusal := _why_left(kind, layer._forward_method, config)):
            note_refusal(kind, refusal)

    rewrite(
        module,
        "CustomOp.__init__",
        pattern="self._forward_method = self.dispatch_forward(compile_native=compile_native)",
        template="""
            ...
            note_owner(self)
        """,
        helpers={"note_owner": note},
    )


def _why_left(kind: str, method: Callable[..., Any], config: Any) -> Refusal | None:
    package, name = method.__module__.partition(".")[0], method.__qualname__
    providers = getattr(getattr(config.kernel_config, "ir_op_priority", None), "rms_norm", None) or ["native"]
    if is_batch_invariant():
        return BATCH_INVARIANT
    if kind == "RMSNorm" and package == "vllm" and providers[0] != "native":
        return Refusal("no gain", f"vllm's provider {providers[0]}", "already has a kernel for this layer")
    if not name.endswith(("forward_native", "forward_cpu")):
        return Refusal(
            "no gain", f"{package}'s {name}", "already runs this layer, unless it falls back to plain PyTorch"
        )
    is_compiled = _engine.has_inductor and config.compilation_config.mode
    return (
        Refusal("no gain", "Inductor", "already fuses this layer wherever the model is compiled")
        if is_compiled
        else None
    )


def _allow_force(module: ModuleType) -> None:
    """The ops are spliced into `forward_native`, so forcing them is running that in place of a vendor's method."""
    splice(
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
    return bool(getattr(_engine.envs, "VLLM_BATCH_INVARIANT", False))


def is_ours(x: Tensor) -> bool:
    """Whether plain PyTorch should give way to an op. Under Inductor, an opaque kernel would block its fusions."""
    is_left_to_vllm = (_engine.has_inductor and is_dynamo_compiling()) or is_batch_invariant()
    return type(x) in PLAIN_TYPES and (not is_left_to_vllm or forces_vllm())


PATCHES = [
    Groundwork("vllm_engine", "vllm.envs", _join_cache_key),
    Groundwork("vllm_engine", "vllm.v1.worker.worker_base", _answer_status),
    Groundwork("vllm_engine", "vllm.model_executor.custom_op", _note_what_is_fused),
    Groundwork("vllm_engine", "vllm.model_executor.custom_op", _allow_force),
]
