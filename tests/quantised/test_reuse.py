"""`reuse` notices a change in packed weights and in their scales, and falls back where a token depends on others."""

import pytest
import torch
from reusing import ask, like_stock

from helpers import fallbacks, on_demand

STORY = list(range(20, 40))
SCALES = {
    "nf4": lambda layer: layer.weight.quant_state.absmax,
    "nested fp4": lambda layer: layer.weight.quant_state.state2.absmax,
    "int8": lambda layer: layer.state.SCB,
    "ao int8": lambda layer: layer.weight.scale,
    "ct int4": lambda layer: layer.weight,
}


@pytest.mark.parametrize("name", ["nf4", "ao int8", *map(on_demand, ["nested fp4", "int8", "ct int4"])])
def test_a_change_in_the_scales(checkpoints, name):
    def program():
        model = checkpoints.load(name)
        with torch.no_grad():
            model(torch.tensor([STORY]))  # in which some formats rearrange their weights
        results = [ask(model, [*STORY, last]) for last in (1, 2)]
        SCALES[name](model.model.layers[0].self_attn.v_proj).data.mul_(2)
        return *results, ask(model, [*STORY, 3])

    assert like_stock(program, tolerance=1e-2).token_hits == len(STORY)
    assert not fallbacks("reuse")


def test_a_maximum_over_the_prompt(checkpoints):
    model = checkpoints.load("ao int8 by tensor")
    assert like_stock(lambda: [ask(model, [*STORY, last]) for last in (1, 2)], tolerance=1e-2).token_hits == 0
    assert fallbacks("reuse") == {("quantised", "granularity")}
