"""Speculative calls of `generate`, beside stock's plain decoding."""

import torch

import accel
from accel._dispatch._accuracy import full_fp32
from accel.patches.transformers.speculation import planning
from accel.patches.transformers.speculation.drafter import Drafter
from generation import generate
from helpers import assert_close

LOOKUP = {"prompt_lookup_num_tokens": 3}


def like_plain(model, batch, drafting, tokens=16, tolerance=1e-4, patch=None, **options):
    """Requires stock's plain tokens, logits and scores up to each row's end. Returns the totals, and both outputs."""
    options = {"output_scores": True} | options
    accel.unpatch_all()
    with full_fp32(model.device):
        plain = generate(model, batch, tokens, **options)
        accel.patch_all(strict=True, **patch or {})
        output = generate(model, batch, tokens, **options, **(drafting(plain) if callable(drafting) else drafting))
    assert output.sequences.tolist() == plain.sequences.tolist()
    assert len(output.logits) == len(output.scores) == len(plain.logits)
    real = model.generation_config.pad_token_id != plain.sequences[:, -len(plain.logits) :].T
    assert_close(torch.stack(output.logits)[real], torch.stack(plain.logits)[real], tolerance)
    scores, expected = (torch.stack(each.scores)[real] for each in (output, plain))
    assert torch.equal(scores.isfinite(), expected.isfinite())
    assert_close(scores.nan_to_num(neginf=0), expected.nan_to_num(neginf=0), tolerance)
    return accel.status().speculation, output, plain


class Scripted(Drafter):
    """Knows the `answers`, and is wrong where `is_wrong(row, index)` says."""

    def __init__(self, answers, most, is_wrong):
        self.answers, self.most, self.is_wrong = answers, most, is_wrong
        self.lengths, self.counts = [0] * len(answers), []

    def start(self, prompt):
        pass

    def draft(self, news, count):
        self.lengths = [length + sum(each.counts[row] for each in news) for row, length in enumerate(self.lengths)]
        self.counts.append(count)
        return torch.tensor([[self._guess(row, at + i) for i in range(count)] for row, at in enumerate(self.lengths)])

    def _guess(self, row, index):
        token = self.answers[row][min(index, len(self.answers[row]) - 1)]
        return (token + 1) % 200 if self.is_wrong(row, index) else token


def scripted(monkeypatch, is_wrong=lambda row, index: False, most=3, made=None):
    """As `drafting`: drafts the plain answers. The drafter is appended to `made`."""

    def drafting(plain):
        drafter = Scripted(plain.sequences[:, -len(plain.logits) :].tolist(), most, is_wrong)
        monkeypatch.setattr(planning, "_drafter", lambda *_: drafter)
        (made if made is not None else []).append(drafter)
        return LOOKUP

    return drafting
