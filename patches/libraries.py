"""What is trusted in PyTorch, and in the libraries that hook or wrap a model without being patched themselves."""

import inspect
import sys
from types import MethodType
from typing import Any

from accel._internal import Policy, declare_dependencies
from accel.plugin import trust

# For hooks and wrappers that fetch weights, move tensors or keep count, whatever the shapes. They have to run.
BLIND_TO_SHAPES: list[Policy] = ["reshape", "lazy mask", "relay"]
# For classes that treat each token alike and apart, and do the same in each step.
TOKEN_BY_TOKEN: list[Policy] = ["reshape", "replay"]


def named(module: str, names: str) -> list[str]:
    return [f"{module}:{name}" for name in names.split()]


def declare() -> None:
    declare_dependencies("torch", "numpy")
    declare_dependencies("torch", "torch_npu", are_ports=True)
    # In these models a convolution sees one patch, or is a delta net's, which is given whole rows.
    layers = "Linear Embedding Conv1d Conv3d LayerNorm RMSNorm SiLU GELU ReLU Dropout Identity Sequential"
    trust(*named("torch.nn.modules", layers), under=TOKEN_BY_TOKEN)

    wrappers = "FullyShardedDataParallel CheckpointWrapper OffloadWrapper"
    trust(*named("torch.distributed", wrappers), under=["reshape"])
    # These weights only say where their values lie.
    trust(*named("torch.distributed", "DTensor FlatParameter"), under=["reshape"])
    trust(
        *named("torch.distributed.fsdp", "FSDPState _register_group_forward_hooks _override_module_mixed_precision"),
        "torch.distributed.fsdp:_pre_backward_hook",
        under=BLIND_TO_SHAPES,
        cause="sharded",
    )
    trust(
        *named("torch.distributed._composable", "_ReplicateState checkpoint"),
        "torch.utils.module_tracker:ModuleTracker",
        "accel.parallel._offload:_Hooks",
        under=BLIND_TO_SHAPES,
    )
    trust("accelerate.hooks:new_forward", under=BLIND_TO_SHAPES, cause="sharded", unwrap=_beneath_accelerate)
    # Mixed precision, as accelerate sets it up.
    trust("accelerate.utils.operations:forward", under=["repeat"], unwrap=_beneath_conversion)
    trust("torch.amp.autocast_mode:decorate_autocast", under=["repeat"], unwrap=_beneath_autocast)

    trust("kernels:_create_func_module", under=TOKEN_BY_TOKEN, unwrap=_beneath_hub_module)
    trust("fla.modules:FusedRMSNormGated", under=["reshape"])  # in Qwen3.5's delta nets, before transformers 5.15


def _beneath_accelerate(wrapper: Any) -> object:
    """The wrapper runs the module's `_hf_hook`, which may be of any class."""
    module = wrapper.args[0]
    hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
    only_move = all(type(hook) is sys.modules["accelerate.hooks"].AlignDevicesHook for hook in hooks)
    return module._old_forward if only_move else None


def _beneath_conversion(method: Any) -> object:
    return _bound_like(method, method.__wrapped__.model_forward)


def _beneath_autocast(method: Any) -> object:
    return _bound_like(method, method.__wrapped__)


def _bound_like(method: object, function: Any) -> object:
    return MethodType(function, method.__self__) if isinstance(method, MethodType) else function


def _beneath_hub_module(module: Any) -> object:
    """With `kernels` installed, transformers turns some functions into modules that call them."""
    return inspect.getclosurevars(type(module).forward).nonlocals.get("func", module)
