"""The verl patch on edited copies of its source. Only a change in what it relies on turns it off."""

import importlib.metadata

import pytest
from trainers import verl_cases
from trainers.edits import assert_told_once
from trainers.test_verl import checkpoint, pytestmark  # noqa: F401
from trainers.verl_cases import SCORED

from accel.patches.trainers.releases import VERL
from helpers import assert_close

ENGINE, LOSSES = "verl.workers.engine.fsdp.transformer_impl", "verl.workers.utils.losses"
DEVICE, METRICS = "device_name = get_device_name()", '"metrics": metrics,'
SCALED = "return logits / temperature.clamp(min=1e-8).to(logits.dtype)"
RESULT, ROLLED = 'model_output["log_probs"] = log_probs', "input_ids_rmpad_rolled = input_ids_rmpad_rolled.squeeze(0)"
GATHERED = "return gather_outputs_and_unpad(tensor, gather_dim=0, unpad_dim=0, padding_size=pad_size)"
NEW_SETTING = f'{RESULT} * (2 if tu.get_non_tensor_data(micro_batch, "doubled", False) else 1)'


@pytest.fixture
def compare(ranks, checkpoint):  # noqa: F811
    """Requires the edited code's own results. Gives rank 0's rows through accel's head, warnings and misfits."""
    if f"verl=={importlib.metadata.version('verl')}" != VERL:
        pytest.skip("the edits are for the newest release")

    def run(*edit, **options):
        results = ranks.run(verl_cases.with_an_edit, checkpoint, *edit, **options)
        for stock, patched, *_ in results:
            for pair in zip(patched, stock, strict=True):
                assert_close(*pair, 1e-4)
        *_, rows, messages, unfit = results[0]
        return rows, [each for each in messages if "fused_loss" in each and ".modeling_" not in each], unfit

    return run


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (ENGINE, DEVICE, f"{DEVICE}; self.steps = 1"),
        (ENGINE, METRICS, f'{METRICS} "padding": output_args["pad_size"],'),
        (ENGINE, SCALED, "return logits * temperature.clamp(min=1e-8).reciprocal()"),
        (ENGINE, ROLLED, f"{ROLLED}.flip(0)"),  # other targets, which accel takes from verl
        (ENGINE, RESULT, NEW_SETTING),
        (LOSSES, "policy_loss = pg_loss", "policy_loss = 2 * pg_loss"),
    ],
)
def test_an_edit_elsewhere_keeps_the_gain(compare, module, old, new):
    assert compare(module, old, new) == ([SCORED] * 4, [], set())


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        (SCALED, f"{SCALED} ** 2", {}),
        ("temperature_rmpad = temperature_rmpad.squeeze(0)", "temperature_rmpad = 2 * temperature_rmpad[0]", {}),
        (RESULT, f'{RESULT}; model_output["doubled"] = 2 * log_probs', {}),
        ('model_output["entropy"] = entropy', 'model_output["entropy"] = entropy.detach()', {}),
        (METRICS, f'{METRICS} "largest": raw_output.logits.max().item(),', {}),
        (METRICS, f'{METRICS} "mean": model_output["log_probs"].values().mean().item(),', {}),
        (GATHERED, f"{GATHERED}.roll(1)", {"ulysses": 2}),
    ],
)
def test_a_change_of_meaning_is_left_to_verl(compare, old, new, options):
    rows, messages, unfit = compare(ENGINE, old, new, **options)
    assert (rows, unfit) == ([], {"fused_loss"})
    assert_told_once(messages, VERL)


def test_a_new_setting_is_probed_once_it_is_on(compare):
    rows, messages, unfit = compare(ENGINE, RESULT, NEW_SETTING, later={"doubled": True})
    assert (rows, unfit) == ([SCORED] * 2, {"fused_loss"})
    assert_told_once(messages, VERL)


@pytest.mark.parametrize(
    ("loss", "old", "new"),
    [
        ("ppo", "policy_loss = pg_loss", 'policy_loss = pg_loss + model_output["log_probs"].values().mean()'),
        ("sft", "shifts=-1", "shifts=-2"),
    ],
)
def test_a_loss_that_reads_other_positions_gets_them_all(compare, loss, old, new):
    rows, messages, unfit = compare(LOSSES, old, new, loss=loss)
    assert rows[0] == SCORED < rows[1]
    assert unfit == {"fused_loss"}
    assert_told_once(messages, VERL)
