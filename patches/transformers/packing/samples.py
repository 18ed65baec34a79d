"""The patch that keeps the samples of a packed row apart, in each kind of layer that a family has."""

from accel.patches.transformers.modeling import Modeling, per_family
from accel.patches.transformers.packing.attention import attend_by_sample, pass_bounds_as_the_mask
from accel.patches.transformers.packing.delta_net import (
    keep_bounds_from_the_tower,
    mix_by_sample,
    pass_bounds_as_the_masks,
)


def _keep_apart(model: Modeling) -> None:
    attend_by_sample(model)
    if model.family.recurrent:
        mix_by_sample(model)
        keep_bounds_from_the_tower(model)
        pass_bounds_as_the_masks(model)
    else:
        pass_bounds_as_the_mask(model)


PATCHES = [*per_family("packed_attention", _keep_apart, ops=("varlen_attention",))]
