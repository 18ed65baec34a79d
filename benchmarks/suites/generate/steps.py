"""Greedy calls of `generate`: the time to the first token, and that of each later step."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import accel
from accel import flops
from accel._models._generation import Generation, timed_generation
from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel.benchmarks.implementations.copy import new_copy
from accel.benchmarks.runner import Implementation, ModelCase, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.runner.subject import Batch, Lora, always_token_one

WARM_UP_TOKENS = 10  # enough to capture a graph and replay it
_COPIES = 8  # in a turn


@contextlib.contextmanager
def graph_metrics(resident: ResidentModel, steps: int) -> Iterator[dict[str, float]]:
    """Yields metrics, which on exit hold what accel's graphs cost and covered, if it has any."""
    metrics: dict[str, float] = {}
    implementation, before = resident.implementation, accel.status().decoding
    yield metrics
    if implementation.is_accel and "decode_graph" not in implementation.options.get("skip", ()):
        after = accel.status().decoding
        metrics["capture_seconds"] = after.capture_seconds - before.capture_seconds
        metrics["replayed"] = (after.replayed_steps - before.replayed_steps) / steps


@dataclass(frozen=True)
class GenerateCase(ModelCase):
    """Its seconds are those of one step, which makes a token for each row."""

    rows: int
    most_rows: int  # among the cases that share a worker, and so an engine
    new_tokens: int
    implementations: ClassVar[tuple[str, ...]] = ("stock", "compiled", "liger", "liger-tuned", "accel", "copy")
    lora: ClassVar[Lora | None] = None

    @property
    def size(self) -> str:
        return f"{self.subject.size}; {self.new_tokens} new tokens"

    @property
    def work(self) -> dict[str, float]:
        """A step's metrics. On average it has to read its weights once, and each row's cache without the padding."""
        description = self.subject.description
        text = description.get("text_config", description)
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
        with (
            resident.measuring(rehearsal=lambda: self._first_tokens(resident, batch)) as metrics,
            graph_metrics(resident, self.new_tokens - 1) as of_graphs,
        ):
            run = self._generate(resident, batch, keep_logits=False)
        return Turn(run.seconds_per_token, metrics | of_graphs | {"first_token_seconds": run.prefill_seconds})

    def time_a_copy(self) -> Turn:
        copy = new_copy(self.device)
        copy()
        seconds, _ = timed(lambda: [copy() for _ in range(_COPIES)], self.device)
        return Turn(seconds / _COPIES)

    def batch(self, config: Any) -> Batch:
        return self.subject.padded_batch(config, self.device, self.rows)

    def _prepared(self, implementation: Implementation) -> tuple[ResidentModel, Batch]:
        resident = self.resident(implementation, lora=self.lora, prepared=not implementation.generate_options())
        resident.model.eval().generation_config.eos_token_id = None  # so that no row stops early
        return resident, self.batch(resident.model.config)

    def _first_tokens(self, resident: ResidentModel, batch: Batch) -> Generation:
        """Stops early rather than asking for fewer tokens, so that a static cache has the size that will be timed."""
        length = batch["input_ids"].shape[1] + WARM_UP_TOKENS

        def is_done(ids: Tensor, scores: Tensor) -> Tensor:
            return ids.new_full(ids.shape[:1], ids.shape[1] >= length, dtype=torch.bool)

        return self._generate(resident, batch, steer=always_token_one, stopping_criteria=[is_done])

    def _generate(self, resident: ResidentModel, batch: Batch, **options: Any) -> Generation:
        options |= resident.implementation.generate_options()
        with self.lora.autocast(resident.model) if self.lora else contextlib.nullcontext():
            return timed_generation(resident.model, batch, self.new_tokens, **options)


@dataclass(frozen=True)
class TextCase(GenerateCase):
    """Without images, so that an engine for text can run it."""

    implementations = ("stock", "accel", "copy")

    @property
    def size(self) -> str:
        return f"{self.subject.size_with(f'{self.subject.tokens} tokens of text')}; {self.new_tokens} new tokens"

    @property
    def tolerance(self) -> float:
        """By default its dtype is not the run's."""
        return 1e-3 if self.subject.dtype == torch.float32 else 0.1

    def batch(self, config: Any) -> Batch:
        return self.subject.text_batch(self.device, self.rows)


@dataclass(frozen=True)
class QloraCase(GenerateCase):
    implementations = ("stock", "accel")
    lora = Lora(in_4_bits=True)
    tolerance = 0.2  # as in half precision, since on some CPUs bitsandbytes multiplies in bf16 whatever the dtype

    @property
    def size(self) -> str:
        return f"{super().size}; NF4 with LoRA"

    @property
    def work(self) -> dict[str, float]:
        return {"tokens": self.rows}
