"""The ms-swift patches on edited copies of its source. Only a change in what they rely on turns them off."""

import pytest
from trainers.edits import assert_told_once, edited, misfits, warnings
from trainers.test_ms_swift_functions import SCORED, dpo, grpo, head_rows, loaded, swift  # noqa: F401

import accel
from accel.patches.trainers.releases import MS_SWIFT
from helpers import assert_close

pytestmark = pytest.mark.on_demand
DPO, GRPO, MIXIN = (f"rlhf_trainers.{name}" for name in ("dpo_trainer", "grpo_trainer", "rlhf_mixin"))
QWEN = "model.models.qwen"
KEPT, DIVIDED = "origin_per_token_logps = per_token_logps", "logits.div_(self.temperature)"
HANDED_ON = (
    "if not is_deepspeed_enabled():\n            return self.origin_forward(\n                input_ids=input_ids"
)


@pytest.fixture
def compare(head_rows):  # noqa: F811
    """Requires the edited code's own results. Gives the rows scored and the tokens shared, warnings and misfits."""
    pytest.importorskip("swift", minversion=MS_SWIFT.partition("==")[2])

    def run(method, module, old, new):
        swift(DPO), swift(GRPO)
        with edited(swift(module), old, new), warnings() as messages:
            model = loaded()
            stock = method(model)
            accel.patch_all(fused_loss=True, compact=True)
            for _ in range(2):
                assert_close(method(model), stock, 1e-4)
            return sum(head_rows), bool(accel.status().compact.shared_tokens), messages, misfits(MS_SWIFT)

    return run


@pytest.mark.parametrize(
    ("method", "module", "old", "new"),
    [
        (dpo, DPO, KEPT, "origin_per_token_logps = 2 * per_token_logps"),
        (dpo, MIXIN, "selective_log_softmax(logits, labels)", "selective_log_softmax(logits.float(), labels)"),
        (grpo, GRPO, DIVIDED, "logits = logits / self.temperature"),
        (grpo, GRPO, "use_sp = self.template", "self.calls = 1; use_sp = self.template"),
        (dpo, QWEN, "You must specify exactly one of", "Give one of"),
    ],
)
def test_an_edit_elsewhere_keeps_the_gain(compare, method, module, old, new):
    assert compare(method, module, old, new) == (2 * SCORED, True, [], set())


@pytest.mark.parametrize(
    ("method", "module", "old", "new"),
    [
        (dpo, DPO, KEPT, "origin_per_token_logps = per_token_logps + all_logits.logsumexp(-1)"),
        (dpo, DPO, KEPT, "origin_per_token_logps = per_token_logps + outputs.logits.logsumexp(-1)"),
        (dpo, DPO, KEPT, "origin_per_token_logps = per_token_logps + mean_all_logits"),
        (dpo, DPO, "all_logits = outputs.logits", "all_logits = outputs.logits / 2"),
        (dpo, MIXIN, "selective_log_softmax(logits, labels)", "selective_log_softmax(logits / 2, labels)"),
        (dpo, MIXIN, "reduce_logits = logits.mean(-1)", "reduce_logits = logits.amax(-1)"),
        (grpo, GRPO, DIVIDED, "pass"),
        (grpo, GRPO, DIVIDED, "logits = 30 * (logits / self.temperature / 30).tanh()"),
        (grpo, GRPO, DIVIDED, f"{DIVIDED}; self.largest_logit = logits.max()"),
        (grpo, GRPO, "model(**model_inputs).logits", "model(**model_inputs, output_hidden_states=False).logits"),
    ],
)
def test_a_change_of_meaning_is_left_to_ms_swift(compare, method, module, old, new):
    scored, _, messages, unfit = compare(method, module, old, new)
    assert (scored, unfit) == (0, {"fused_loss"})
    assert_told_once(messages, MS_SWIFT)


def test_a_wrapper_that_changes_an_argument_is_not_trusted(compare):
    _, has_shared, _, unfit = compare(dpo, QWEN, HANDED_ON, f"{HANDED_ON}.clamp(min=3)")
    assert (has_shared, unfit) == (False, {"compact", "generate"})
