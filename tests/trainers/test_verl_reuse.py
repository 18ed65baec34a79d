"""`reuse=True` under verl's engine, whose FSDP shards each block of the vision encoder."""

import importlib.util

import pytest
from trainers import verl_reuse_cases

from documented_runs import save_checkpoint
from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(
        not importlib.util.find_spec("tensordict"), reason="verl is not installed with its dependencies"
    ),
]
LORA = {"model": {"lora_rank": 4, "exclude_modules": ".*visual.*"}}
CASES = {  # with the images encoded, and the hits among the 12 that the four forwards are given
    "a frozen encoder": (LORA, (1, 11), set()),
    "a trained encoder": ({}, (1, 5), {"unsupported"}),
    "FSDP1": (LORA | {"engine": {"strategy": "fsdp"}}, (0, 0), {"unsupported"}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_steps(ranks, tmp_path, case):
    options, counts, causes = CASES[case]
    checkpoint = save_checkpoint(tmp_path)
    for stock, steps, totals, fallbacks in ranks.run(verl_reuse_cases.stock_and_reusing, checkpoint, **options):
        assert_close(steps, [stock, stock], 1e-4)
        assert (totals.images_encoded, totals.encoder_hits) == counts
        assert {cause for cause, _ in fallbacks} == causes
