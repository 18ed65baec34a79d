"""The launches and host-device syncs of a round that checks 8 tokens, and of a plain step. Nothing is timed."""

from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from accel._support._log import Unavailable
from accel.benchmarks.implementations.drafts import ACCEL_DRAFTS
from accel.benchmarks.runner import Implementation, ModelCase, Turn, accel_at_work
from accel.benchmarks.runner.counter import counting
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites.counts import _as_on_a_gpu
from accel.benchmarks.suites.generate.calls import QWEN_SAMPLING

WIDTH = 8  # tokens: the latest, and a draft
_END = 1 << 30  # which no row can draw, so that the stop check is made and never ends the call
_DRAFTERS = ("lookup", "assistant")
_CHOICES: dict[str, dict[str, Any]] = {"greedy": {"do_sample": False}, "sampled": QWEN_SAMPLING}


def round_cases(subject: Subject, device: torch.device) -> list["RoundCase"]:
    pairs = [(drafter, choice) for drafter in _DRAFTERS for choice in _CHOICES]
    return [RoundCase(f"counted, {', '.join(pair)}", subject, device, *pair) for pair in pairs]


@dataclass(frozen=True)
class RoundCase(ModelCase):
    """The second step or round, with all of the loop's work. The drafter's launches are apart."""

    drafter: str
    choice: str
    implementations = ("stock", "accel", "accel-drafts")

    @property
    def size(self) -> str:
        return f"{self.subject.size}; a step, or a round that checks {WIDTH} tokens: counted, not timed"

    def turn(self, implementation: Implementation) -> Turn:
        return Turn()  # counts do not vary

    def warm_up(self, implementation: Implementation) -> Turn:
        # A replay would hide the launches that its graph holds.
        eager = replace(implementation, options={"skip": ["decode_graph"]})
        with _as_on_a_gpu(implementation, self.device), accel_at_work(implementation, generating=True) as turn:
            model = self.subject.build(eager, self.device).eval()
            arguments = self.subject.batch(model.config, self.device) | _CHOICES[self.choice]
            arguments["input_ids"][:, -1] = 0  # which a lookup then finds, since each token that is chosen is a 0
            if implementation is ACCEL_DRAFTS:
                turn.metrics |= _count_a_round(model, arguments | self._drafting(eager))
            else:
                turn.metrics |= _count_a_step(model, arguments)
        return turn

    def _drafting(self, implementation: Implementation) -> dict[str, Any]:
        if self.drafter == "lookup":
            return {"prompt_lookup_num_tokens": WIDTH - 1}
        assistant = self.subject.with_depth(1, 1).build(implementation, self.device).eval()
        return {"assistant_model": assistant, "num_assistant_tokens": WIDTH - 1}


def _count_a_step(model: Any, arguments: dict[str, Any]) -> dict[str, int]:
    marks, call = [], type(model).__call__

    def mark_and_call(*args: Any, **kwargs: Any) -> Any:
        marks.append(totals.copy())
        return call(*args, **kwargs)

    with counting(model) as totals, mock.patch.object(type(model), "__call__", mark_and_call):
        model.generate(**arguments, max_new_tokens=4, eos_token_id=_END)
    return {name: marks[3][name] - marks[2][name] for name in ("launches", "host_syncs")}


def _count_a_round(model: Any, arguments: dict[str, Any]) -> dict[str, int]:
    """No logits are computed, so the drafts are kept whole whatever is accepted."""
    from accel.patches.transformers.speculation.pace import Pace
    from accel.patches.transformers.speculation.rounds import Speculation

    rounds: list[dict[str, int]] = []
    run, draft = Speculation._round, Speculation._draft

    def run_and_count(speculation: Speculation) -> None:
        before = totals.copy()
        run(speculation)
        rounds.append({name: totals[name] - before[name] for name in ("launches", "drafter_launches", "host_syncs")})

    def draft_apart(speculation: Speculation, count: int) -> Tensor | None:
        before, drafts = totals["launches"], draft(speculation, count)
        if drafts is None and len(rounds) < 2:
            raise Unavailable("the drafter proposed no tokens")
        totals["drafter_launches"] += totals["launches"] - before
        totals["launches"] = before
        return drafts

    with (
        counting(model) as totals,
        mock.patch.object(Pace, "next_length", return_value=WIDTH - 1),
        mock.patch.multiple(Speculation, _round=run_and_count, _draft=draft_apart),
    ):
        model.generate(**arguments, max_new_tokens=2 * WIDTH + 1, eos_token_id=_END)
    if len(rounds) < 2:
        raise Unavailable("accel did not use speculative decoding (run `accel doctor` to look for the cause)")
    return rounds[1]
