"""What is trusted in transformers."""

from accel._internal import FAMILIES, Policy, declare_dependencies
from accel.patches.libraries import BLIND_TO_SHAPES, TOKEN_BY_TOKEN, named
from accel.plugin import trust

# They hold the text model or the tower, or are a function.
_NO_LAYERS = ("body", "head", "rotary")


def declare() -> None:
    declare_dependencies("transformers", "kernels", "torchvision", "PIL", "packaging")
    # These stay behind for good, and do nothing unless outputs or gradients are asked for.
    idle_hooks = named("transformers", "output_capturing_hook make_inputs_require_grads")
    trust(*idle_hooks, under=["replay", *BLIND_TO_SHAPES])
    trust(
        "transformers.modeling_layers:GradientCheckpointingLayer",  # for the `__call__` that some releases have
        *named("transformers.activations", "SiLUActivation GELUActivation GELUTanh QuickGELUActivation"),
        under=TOKEN_BY_TOKEN,
    )
    for family in FAMILIES:
        policies: list[Policy] = ["replay"] if "generate" in family.patches else []
        policies += ["reshape"] if "compact" in family.patches else []
        classes = [name for part in family.parts if part not in _NO_LAYERS for name in family.names(part)]
        trust(*named(family.module, " ".join(classes)), under=policies)
