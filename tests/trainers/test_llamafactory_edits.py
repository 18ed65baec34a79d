"""The LLaMA-Factory patch on edited copies of its source. Only a change in what it relies on turns it off."""

import importlib

import pytest
from trainers.edits import assert_told_once, edited, misfits, warnings
from trainers.test_llamafactory import SCORED, config, pytestmark, rows, train  # noqa: F401

import accel
from accel.patches.trainers.releases import LLAMA_FACTORY
from documented_runs import assert_same_logs

TRAINER, UTILS = "llamafactory.train.dpo.trainer", "llamafactory.train.trainer_utils"


@pytest.fixture
def compare(config, rows):  # noqa: F811
    """Requires the edited code's own logs. Gives the rows that accel scored, the warnings, and the misfits."""

    def run(module, old, new):
        with edited(importlib.import_module(module), old, new), warnings() as messages:
            stock = train(config | {"ld_alpha": 0.3})
            accel.patch_all(fused_loss=True, only=["fused_loss"])
            assert_same_logs(train(config | {"ld_alpha": 0.3}), stock)
            return sum(rows), messages, misfits(LLAMA_FACTORY)

    return run


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (TRAINER, '"chosen_logps": chosen_logps,', '"chosen_logps": 2 * chosen_logps, "length": chosen_length,'),
        (TRAINER, "logits=all_logits, labels=labels,", "labels=labels, logits=all_logits,"),
        (UTILS, "logits.log_softmax(-1)", "(logits - logits.logsumexp(-1, keepdim=True))"),
    ],
)
def test_an_edit_elsewhere_keeps_the_gain(compare, module, old, new):
    assert compare(module, old, new) == (2 * SCORED, [], set())


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (TRAINER, "policy_chosen_logits.mean()", "policy_chosen_logits.max()"),
        (TRAINER, '"chosen_logps": chosen_logps,', '"chosen_logps": chosen_logps + chosen_logits.std((1, 2)),'),
        (UTILS, "logits.log_softmax(-1)", "(logits / 2).log_softmax(-1)"),
    ],
)
def test_a_change_of_meaning_is_left_to_llama_factory(compare, module, old, new):
    scored, messages, unfit = compare(module, old, new)
    assert (scored, unfit) == (0, {"fused_loss"})
    assert_told_once(messages, LLAMA_FACTORY)


def test_a_change_to_one_setting_keeps_the_gain_without_it(compare):
    """The reference's log-probs are never discounted."""
    scored, messages, _ = compare(UTILS, "front_logps + ld_alpha * rear_logps", "ld_alpha * front_logps + rear_logps")
    assert scored == SCORED
    assert_told_once(messages, LLAMA_FACTORY)
