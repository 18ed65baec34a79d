"""Whole calls of `generate`, prefill included, whose rows stop at lengths that the call is not told."""

import contextlib
import random
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from accel.benchmarks.runner import Implementation, ModelCase, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.runner.subject import Batch, Lora, new_sample, padded
from accel.benchmarks.suites.generate.steps import WARM_UP_TOKENS, graph_metrics

QWEN_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}
GROUPS, ANSWERS = 4, 8
_QUESTION, _ALLOWED = 32, 256  # tokens, of a short answer's prompt and its `max_new_tokens`


@dataclass(frozen=True)
class _CallCase(ModelCase):
    new_tokens: int
    """Of the longest row."""
    lora: ClassVar[Lora | None] = None

    @property
    def lengths(self) -> list[int]:
        """Of each row's answer."""
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        raise NotImplementedError

    def batch(self, config: Any) -> Batch:
        raise NotImplementedError

    def warm_up(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        with accel_at_work(implementation, generating=True, compacted=True) as turn, resident.on_device():
            turn.answers = sample(*self._first_logits(resident, batch))
            if implementation.is_accel and self.device.type != "cpu":  # which builds the kernels of every batch size
                self.generate(resident, batch, self.lengths)
        turn.metrics["tokens"] = sum(self.lengths)
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        with (
            resident.measuring(rehearsal=lambda: self._first_logits(resident, batch)) as metrics,
            graph_metrics(resident, self.new_tokens - 1) as of_graphs,
        ):
            seconds, _ = timed(lambda: self.generate(resident, batch, self.lengths), self.device)
        return Turn(seconds, metrics | of_graphs)

    def generate(self, resident: ResidentModel, batch: Batch, lengths: list[int], **options: Any) -> Any:
        ends = batch["input_ids"].shape[1] + torch.tensor(lengths, device=self.device)
        options |= self.options | {
            "stopping_criteria": [lambda ids, scores: ends <= ids.shape[1]],
            # With an end token, finished rows are padded. No row can draw this one.
            "eos_token_id": self.subject.text_config["vocab_size"],
            "pad_token_id": 0,
        }
        torch.manual_seed(0)
        with self.lora.autocast(resident.model) if self.lora else contextlib.nullcontext():
            return resident.model.generate(**batch, **options)

    def _first_logits(self, resident: ResidentModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Those of each row's first and last token, in shorter answers that are the same for every implementation."""
        lengths = [max(1, n * min(WARM_UP_TOKENS, self.new_tokens) // self.new_tokens) for n in self.lengths]
        tokens = torch.arange(len(lengths), device=self.device)[:, None] % 8 + 1

        def steer(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)

        options = {"logits_processor": [steer], "output_logits": True, "return_dict_in_generate": True}
        logits = self.generate(resident, batch, lengths, **options).logits
        return logits[0], torch.stack([logits[length - 1][row] for row, length in enumerate(lengths)])

    def _prepared(self, implementation: Implementation) -> tuple[ResidentModel, Batch]:
        resident = self.resident(implementation, lora=self.lora, prepared=True)
        return resident, self.batch(resident.model.eval().config)


@dataclass(frozen=True)
class RolloutCase(_CallCase):
    """As GRPO samples: each prompt is repeated for its group, and fp32 adapters run under autocast."""

    implementations = ("stock", "accel", "accel-compact")
    lora = Lora()

    @property
    def size(self) -> str:
        answers = f"{GROUPS} groups of {ANSWERS} sampled answers of {min(self.lengths)} to {self.new_tokens} tokens"
        return f"{self.subject.size}; LoRA; whole calls, {answers}"

    @property
    def lengths(self) -> list[int]:
        """Evenly spread from an eighth of the longest, so that about 44% of the rows' steps come after their end."""
        rows, shortest = GROUPS * ANSWERS, max(1, self.new_tokens // 8)
        lengths = [shortest + round((self.new_tokens - shortest) * row / (rows - 1)) for row in range(rows)]
        random.Random(0).shuffle(lengths)
        return lengths

    @property
    def options(self) -> dict[str, Any]:
        return {"max_new_tokens": self.new_tokens, **QWEN_SAMPLING}

    def batch(self, config: Any) -> Batch:
        prompts = [
            new_sample(config, tokens, self.subject.grids, torch.Generator().manual_seed(seed))
            for seed, tokens in enumerate(self.subject.row_lengths(GROUPS))
        ]
        batch = padded([prompt for prompt in prompts for _ in range(ANSWERS)], config, side="left")
        return {name: tensor.to(self.device) for name, tensor in batch.items() if name != "labels"}


@dataclass(frozen=True)
class AnswerCase(_CallCase):
    """The prompt is short and has no image, so that a gain in the prefill does not hide what the first steps cost."""

    implementations = ("stock", "accel")

    @property
    def size(self) -> str:
        return f"{self.subject.size_with(f'{_QUESTION} tokens of text')}; whole calls"

    @property
    def lengths(self) -> list[int]:
        return [self.new_tokens]

    @property
    def options(self) -> dict[str, Any]:
        return {"max_new_tokens": _ALLOWED, "do_sample": False}

    def batch(self, config: Any) -> Batch:
        return replace(self.subject, tokens=_QUESTION).text_batch(self.device, 1)
