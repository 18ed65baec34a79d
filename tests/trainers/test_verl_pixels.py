"""verl's own forwards under `uint8_pixels`. `nox -s verl` runs them."""

import importlib.util

import pytest
import torch
from pixels import on_ranks

from documented_runs import save_checkpoint
from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(
        not importlib.util.find_spec("tensordict"), reason="verl is not installed with its dependencies"
    ),
]


@pytest.mark.parametrize(
    ("engine", "tolerance"),
    [({}, 1e-4), ({"strategy": "fsdp"}, 1e-4), ({"mixed_precision": None}, 3e-2)],
    ids=["FSDP2", "FSDP1", "bf16"],
)
def test_a_step_of_the_actor(ranks, tmp_path, engine, tolerance):
    for stock, patched, dtype, refused in ranks.run(on_ranks.verl_step, save_checkpoint(tmp_path), engine):
        assert_close(patched, stock, tolerance)
        assert (dtype, refused) == (torch.uint8, set())
