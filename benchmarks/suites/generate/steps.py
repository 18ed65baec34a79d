"""Whole calls of `generate`: the time to the first token, and that of each later step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import accel
from accel import flops
from accel._models._generation import Generation, timed_generation
from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel.benchmarks.implementations.copy import new_copy
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.columns import ERROR, FIRST_TOKEN, PEAK_MEMORY, TIMES, TOKENS_PER_SECOND, bandwidth
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.runner.result_file import CaseRows, Row
from accel.benchmarks.runner.subject import always_token_one

WARM_UP_TOKENS = 8  # enough to capture a graph and replay it
_COPIES = 8  # in a turn


def _cases(plan: BenchmarkPlan) -> list["GenerateCase"]:
    rows = plan.options.rows or [1, 8, 32]
    new_tokens = plan.options.new_tokens or plan.by_device(cpu=16, accelerator=256)
    subjects = plan.subjects(usual_lengths=plan.by_device(cpu=[32, 128], accelerator=[1024, 4096]))
    names = {n: "1 row" if n == 1 else f"{n} rows" for n in rows}
    return [GenerateCase(names[n], each, plan.device, n, max(rows), new_tokens) for each in subjects for n in rows]


@dataclass(frozen=True)
class GenerateCase(ModelCase):
    """Its seconds are those of one step, which makes a token for each row."""

    rows: int
    most_rows: int  # among the cases that share a worker, and so an engine
    new_tokens: int
    implementations = ("stock", "compiled", "liger", "liger-tuned", "accel", "copy")

    @property
    def size(self) -> str:
        return f"{self.subject.size}; {self.new_tokens} new tokens"

    @property
    def work(self) -> dict[str, float]:
        """A step's metrics. On average it has to read its weights once, and each row's cache without the padding."""
        description = self.subject.description
        text = description["text_config"]
        if has_experts(description):  # those that some row picks, if the rows pick at random
            experts = text.get("num_experts") or text["num_local_experts"]
            unpicked = (1 - text["num_experts_per_tok"] / experts) ** self.rows
            text["num_experts_per_tok"] = round(experts * (1 - unpicked))
        work = flops.count(description, [1], backward=False)
        weights = (work.text_linear + work.lm_head) // 2  # a product and a sum for each
        cached_tokens = sum(self.subject.row_lengths(self.rows)) + self.rows * self.new_tokens // 2
        read = weights * self.subject.dtype.itemsize + cached_tokens * self.subject.cache_bytes_per_token
        return {"tokens": self.rows, "bytes": read}

    def warm_up(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        compiles = "compile_config" in implementation.generate_options()
        if compiles:  # or a second number of rows would get slower code for any number
            torch.compiler.reset()
        with accel_at_work(implementation, generating=True) as turn, resident.on_device():
            logits = self._first_tokens(resident, batch).logits
        if compiles and not hasattr(resident.model, "_compiled_call"):
            raise Unavailable("generate did not compile this model")
        return Turn(None, self.work, turn.note, sample(logits[0], logits[-1]))

    def turn(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        # The rehearsal is needed for a compiled graph too, under which the weights have moved.
        with resident.measuring(rehearsal=lambda: self._first_tokens(resident, batch)) as metrics:
            before = accel.status().decoding
            run = self._generate(resident, batch, keep_logits=False)
        metrics["first_token_seconds"] = run.prefill_seconds
        has_graphs = implementation.is_accel and "decode_graph" not in implementation.options.get("skip", ())
        if has_graphs and self.device.type != "cpu":
            after = accel.status().decoding
            metrics["capture_seconds"] = after.capture_seconds - before.capture_seconds
            metrics["replayed"] = (after.replayed_steps - before.replayed_steps) / (self.new_tokens - 1)
        return Turn(run.seconds_per_token, metrics)

    def time_a_copy(self) -> Turn:
        copy = new_copy(self.device)
        copy()
        seconds, _ = timed(lambda: [copy() for _ in range(_COPIES)], self.device)
        return Turn(seconds / _COPIES)

    def _prepared(self, implementation: Implementation) -> tuple[ResidentModel, dict[str, Tensor]]:
        resident = self.resident(implementation, prepared=not implementation.generate_options())
        resident.model.eval().generation_config.eos_token_id = None  # so that no row stops early
        return resident, self.subject.padded_batch(resident.model.config, self.device, self.rows)

    def _first_tokens(self, resident: ResidentModel, batch: dict[str, Tensor]) -> Generation:
        """Stops early rather than asking for fewer tokens, so that a static cache has the size that will be timed."""
        length = batch["input_ids"].shape[1] + WARM_UP_TOKENS

        def is_done(ids: Tensor, scores: Tensor) -> Tensor:
            return ids.new_full(ids.shape[:1], ids.shape[1] >= length, dtype=torch.bool)

        return self._generate(resident, batch, steer=always_token_one, stopping_criteria=[is_done])

    def _generate(self, resident: ResidentModel, batch: dict[str, Tensor], **options: Any) -> Generation:
        options |= resident.implementation.generate_options()
        return timed_generation(resident.model, batch, self.new_tokens, **options)


def _ceiling(row: Row, rows: CaseRows) -> str:
    """The tokens per second of a step that only read its bytes, as fast as the copy moved its own."""
    copy = rows.get("copy")
    if not (copy and copy.seconds and "bytes" in copy.metrics and row.metrics.get("bytes") and "tokens" in row.metrics):
        return ""
    return f"{row.metrics['tokens'] * copy.metrics['bytes'] / copy.median / row.metrics['bytes']:.1f}"


SUITE = Suite(
    "generate",
    "whole calls of generate",
    _cases,
    title="Generation, measured",
    columns={
        **TIMES,
        "tokens/s": TOKENS_PER_SECOND,
        "ceiling": _ceiling,
        "of copy bandwidth": bandwidth,
        "first token": FIRST_TOKEN,
        "peak memory": PEAK_MEMORY,
        "logits differ by": ERROR,
    },
    order=30,
    rounds=3,
    time_limit=600,
)
