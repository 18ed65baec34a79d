"""The log-probs that the trainers' patches take, against the full logits."""

import pytest
import torch
from torch import nn

from accel._loss._scores import scores, why_not_scored
from accel._models import tiny_model
from helpers import assert_close, fallbacks, kernel_calls


@pytest.mark.parametrize("hooked", [False, True], ids=["bare", "hooked"])
@pytest.mark.parametrize("kept", [0, 5, torch.tensor([1, 4, 6])], ids=["all", "the last", "some"])
def test_the_scores_are_those_of_the_logits(kept, hooked):
    model, inputs = tiny_model.build(), tiny_model.batch("cpu") | {"logits_to_keep": kept}
    if hooked:
        model.lm_head.register_forward_hook(lambda head, args, logits: logits + 1)
    logits = model(**inputs).logits
    targets = torch.arange(logits.shape[:2].numel()).view(logits.shape[:2])
    scored = targets % 3 > 0
    tempered = torch.distributions.Categorical(logits=logits / 0.7)
    with kernel_calls("cpu") as calls:
        found = scores(
            model, inputs, targets.masked_fill(~scored, -100), temperature=0.7, entropy=True, mean_logits=True
        )
    expected = tempered.log_prob(targets) * scored, tempered.entropy() * scored, logits.mean(-1)
    assert_close(found[:3], expected, 1e-4)
    gradients = [torch.autograd.grad((each[0] + each[1]).sum(), model.lm_head.weight) for each in (found, expected)]
    assert_close(*gradients, 1e-4)
    assert calls["cross_entropy"] == 1
    assert fallbacks() == ({("hooked", "Linear")} if hooked else set())


def test_a_model_that_cannot_be_scored_is_told_beforehand():
    model = tiny_model.build()
    assert why_not_scored(model) is None
    assert why_not_scored(nn.Sequential(model)) is None
    assert why_not_scored(model.model)[:2] == ("unsupported", "Qwen3VLModel")
    assert why_not_scored(torch.compile(model))[:2] == ("compiling", "the model")
    tuned = nn.ModuleDict({"base_model": model, "prompt_encoder": nn.Identity()})
    assert why_not_scored(tuned)[:2] == ("unsupported", "prompt tuning")
    assert why_not_scored(model.double())[:2] == ("dtype", "the LM head")
    model.__class__ = type("Capped", (type(model),), {})
    assert why_not_scored(model)[:2] == ("unsupported", "Capped")
