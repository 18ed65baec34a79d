"""What is trusted in DeepSpeed. ZeRO-2 only hooks gradients, and ZeRO-3 every module too.

This stays as long as ZeRO-3 gathers weights by module. The fusions that read one go through `gathered`.
"""

from typing import Any

from accel._internal import POLICIES, know
from accel.patches.libraries import BLIND_TO_SHAPES
from accel.plugin import trust


def declare() -> None:
    trust(
        "deepspeed.runtime.zero:DeepSpeedZeRoOffload",
        "deepspeed.runtime.zero.stage3:reduce_leaf_module_grads",
        "deepspeed.runtime.utils:OutputBackwardHookManager",  # on every tensor that the model returns
        under=BLIND_TO_SHAPES,
        cause="sharded",
    )
    trust("deepspeed.utils.nvtx:instrument_w_nvtx", under=[], unwrap=_beneath_the_profilers_range)
    # `zero.Init` sets this for good. It is known by its name, as the hooks are, since every model relies on it.
    linear = "deepspeed.runtime.zero.linear:zero3_linear_wrap"
    know(linear, None, stands_for=["torch.nn.functional:linear"], under=POLICIES)


def _beneath_the_profilers_range(wrapper: Any) -> object:
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else None
