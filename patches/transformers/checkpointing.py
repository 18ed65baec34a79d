"""Has PyTorch's checkpoint recompute by the path that its forward took. This stays as long as fusions have guards."""

from types import ModuleType

from accel._internal import Groundwork, keeping_answers
from accel.plugin import rewrite

_WAITS_FOR = "transformers.modeling_layers"  # so that a process without a model is left alone
_GENERATOR = "_checkpoint_without_reentrant_generator"  # the reentrant kind builds its graph anew, by any path


def _keep_the_path(_: ModuleType) -> None:
    from torch.utils import checkpoint  # which brings sympy with it, in PyTorch 2.7

    rewrite(
        checkpoint,
        f"{_GENERATOR}_impl" if hasattr(checkpoint, f"{_GENERATOR}_impl") else _GENERATOR,
        pattern="ON_DEVICE, ON_CPU = _get_autocast_kwargs(device_type=device_type)",
        template="""
            forward_context, recompute_context = keeping_answers(forward_context, recompute_context)
            ...
        """,
        helpers={"keeping_answers": keeping_answers},
    )


PATCHES = [Groundwork("checkpointing", _WAITS_FOR, _keep_the_path)]
