"""Training steps under `compact=True`: on a group of answers, on a padded batch, and where nothing can be saved."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.columns import ERROR, PEAK_MEMORY, TIMES, speed_up_over
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.runner.subject import new_sample, padded

GROUP, PADDED, UNIQUE = "group of 8", "padded batch", "nothing to save"
_SHARES = [1, 0.44, 0.68, 0.32] * 2  # of the longest row, which makes 39% padding


def _cases(plan: BenchmarkPlan) -> list["CompactCase"]:
    layers, prompt, answer = plan.by_device(cpu=(2, 193, 32), accelerator=(4, 768, 200))
    subjects = plan.subjects(usual_lengths=[prompt], usual_layers=layers)
    answer = plan.options.new_tokens or answer
    return [CompactCase(name, subject, plan.device, answer) for subject in subjects for name in (GROUP, PADDED, UNIQUE)]


@dataclass(frozen=True)
class CompactCase(ModelCase):
    """Each row is an image, the rest of a prompt, and an answer. The subject's tokens are those of a prompt."""

    answer: int
    implementations = ("stock", "liger-tuned", "accel-fused", "accel-compact")

    @property
    def side(self) -> int:
        """Of the square image, in tokens. It makes up to three quarters of the prompt."""
        return math.isqrt(self.subject.tokens * 3 // 4)

    @property
    def checkpointing(self) -> bool:
        """Without it, stock's step of a whole 8B does not fit in 80 GB."""
        return self.device.type != "cpu"

    @property
    def size(self) -> str:
        lengths = f"prompts of {self.subject.tokens} tokens, {self.side**2} of an image, answers of {self.answer}"
        return self.subject.size_with(lengths) + (", with checkpointing" if self.checkpointing else "")

    def warm_up(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        with resident.on_device(), accel_at_work(implementation, compacted=self.name != UNIQUE) as turn:
            loss = _step(resident, batch)
            body = resident.model.model
            # Early in the text model and in the tower, so that they have come through the whole backward.
            firsts = body.language_model.layers[0].self_attn.v_proj, body.visual.blocks[0].attn.proj
            turn.answers = sample(loss, *(layer.weight.grad for layer in firsts))
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        resident, batch = self._prepared(implementation)
        with resident.measuring(rehearsal=lambda: _step(resident, batch)) as metrics:
            seconds, _ = timed(lambda: _step(resident, batch), self.device)
        return Turn(seconds, metrics)

    def batch(self, config: Any) -> dict[str, Tensor]:
        """Padded on the right. The labels are the answers, from one place before the earliest of them."""
        rows = self._rows()
        for_answers = torch.Generator().manual_seed(len(rows))  # which no prompt has
        samples = []
        for prompt, answer, side, seed in rows:
            patches = side * config.vision_config.spatial_merge_size
            row = new_sample(config, prompt, [[1, patches, patches]], torch.Generator().manual_seed(seed))
            answer_ids = new_sample(config, answer, [], for_answers)["input_ids"]
            row["input_ids"] = torch.cat([row["input_ids"], answer_ids])
            row["labels"] = torch.cat([torch.full((prompt,), -100), answer_ids])
            samples.append(row)
        batch = padded(samples, config)
        batch["labels"] = batch["labels"][:, min(prompt for prompt, *_ in rows) - 1 :].contiguous()
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _rows(self) -> list[tuple[int, int, int, int]]:
        """For each: the lengths of its prompt and its answer, its image's side, and the seed of its prompt."""
        if self.name == PADDED:  # as in the other suites, up to a quarter is an image, and the last quarter is labelled
            lengths = [round(share * (self.subject.tokens + self.answer)) for share in _SHARES]
            return [(n - n // 4, n // 4, math.isqrt(n // 4), seed) for seed, n in enumerate(lengths)]
        # Different images of one size cost the most to plan for, since their pixels have to be compared.
        seeds = [0] * 8 if self.name == GROUP else range(4)
        return [(self.subject.tokens, self.answer, self.side, seed) for seed in seeds]

    def _prepared(self, implementation: Implementation) -> tuple[ResidentModel, dict[str, Tensor]]:
        resident = self.resident(implementation)
        model = resident.model.train()
        if self.checkpointing and not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return resident, self.batch(model.config)


def _step(resident: ResidentModel, batch: dict[str, Tensor]) -> Tensor:
    """The head starts at the first answer, as a trainer has it."""
    options = resident.implementation.loss_options
    loss: Tensor = resident.model(**batch, logits_to_keep=batch["labels"].shape[1], use_cache=False, **options).loss
    loss.backward()
    return loss.detach()


SUITE = Suite(
    "compact",
    "Time training steps with compact=True, on shared prompts and on padded batches.",
    _cases,
    title="Training steps under compact=True, with times measured and savings counted",
    columns=TIMES | speed_up_over("accel-fused") | {"peak memory": PEAK_MEMORY, "difference": ERROR},
    rounds=3,
    time_limit=600,
)
