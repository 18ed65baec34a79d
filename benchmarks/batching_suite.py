"""Packing by token budget against padding, on a long-tailed mix. Both make equally many batches of it."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from accel._models._building import new_config, token_types
from accel._models._released import RELEASED, Description
from accel._support._runtime import synchronize
from accel.batching import TokenBudgetSampler, pack
from accel.batching._sampler import rates
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.model_suite import ModelCase, runner_for
from accel.benchmarks.race import Case, Turn, sample
from accel.benchmarks.subject import Subject

PLANNED = [100_000, 1_000_000]  # samples; two sizes, to show the growth
_MODEL, _BUDGET, _RANKS = "Qwen3-VL-8B", 8192, 8  # for planning, which runs no model
_LEAST_BUDGET, _SHORTEST, _BATCHES = 128, 6, 2


def cases(subjects: list[Subject], device: torch.device) -> list[Case]:
    return [*map(PlanningCase, PLANNED), *(TrainingCase(subject, device) for subject in subjects)]


def long_tailed(count: int, budget: int, description: Description) -> tuple[Tensor, Tensor]:
    """Log-normal lengths up to half the budget, and the side in patches of the image that every other sample has."""
    spread = torch.randn(count, generator=torch.Generator().manual_seed(0)).exp()
    lengths = (spread * max(budget / 20, 2 * _SHORTEST)).clamp(_SHORTEST, budget // 2).long()
    sides = (lengths / 3).sqrt().long() * description["vision_config"]["spatial_merge_size"]
    return lengths, sides * (torch.arange(count) % 2)


def _metrics(batches: list[list[int]], lengths: Tensor, patches: Tensor, padded: bool) -> dict[str, float]:
    """Counted. A step lasts as long as its slowest rank."""
    per_patch, per_pair = rates(RELEASED[_MODEL])
    members = torch.tensor([index for batch in batches for index in batch])
    batch = torch.repeat_interleave(torch.tensor(list(map(len, batches))))
    tokens, vision = lengths[members].double(), patches[members].double() * per_patch
    rows = tokens.new_zeros(len(batches)).scatter_reduce(0, batch, tokens, "amax")[batch] if padded else tokens
    paid = (rows + vision).sum() if padded else len(batches) * _BUDGET
    steps = batch.bincount(rows + vision + rows**2 * per_pair).view(-1, _RANKS)
    return {
        "waste": float(1 - (tokens + vision).sum() / paid),
        "imbalance": float(steps.amax(1).sum() / steps.mean(1).sum() - 1),
    }


def _in_order(samples: int, batches: int) -> list[list[int]]:
    """Stock's batches: the mix is already in random order."""
    return [part.tolist() for part in torch.arange(samples).tensor_split(batches)]


@dataclass(frozen=True)
class PlanningCase:
    samples: int
    suite = "batching"
    size = f"{_MODEL}, a budget of {_BUDGET} tokens, {_RANKS} ranks"

    @property
    def name(self) -> str:
        return f"planning {self.samples:,} samples"

    @property
    def contenders(self) -> list[str]:
        return ["stock", "accel"]

    def warm_up(self, contender: str) -> Turn:
        lengths, sides = long_tailed(self.samples, _BUDGET, RELEASED[_MODEL])
        sampler = self._sampler(lengths, sides)
        batches = list(sampler) if contender == "accel" else _in_order(self.samples, len(sampler))
        return Turn(None, _metrics(batches, lengths, sides**2, padded=contender != "accel"))

    def turn(self, contender: str) -> Turn:
        if contender != "accel":  # stock makes no plan
            return Turn()
        mix = long_tailed(self.samples, _BUDGET, RELEASED[_MODEL])
        start = time.perf_counter()
        list(self._sampler(*mix))
        return Turn(time.perf_counter() - start)

    def _sampler(self, lengths: Tensor, sides: Tensor) -> TokenBudgetSampler:
        return TokenBudgetSampler(lengths, _BUDGET, patches=sides**2, config=RELEASED[_MODEL], ranks=_RANKS)


@dataclass(frozen=True)
class TrainingCase:
    subject: Subject
    device: torch.device
    suite, name = "batching", "training on the mix"

    @property
    def budget(self) -> int:
        return max(_LEAST_BUDGET, self.subject.tokens)

    @property
    def size(self) -> str:
        model, _, dtype = self.subject.size.split("; ")
        return f"{model}; a budget of {self.budget} tokens; {dtype}"

    @property
    def contenders(self) -> list[str]:
        return ["stock", "accel"]

    def warm_up(self, contender: str) -> Turn:
        with accel_at_work(contender) as evidence:
            turn = self.turn(contender)
        return Turn(None, turn.metrics, evidence.note, turn.answers)

    def turn(self, contender: str) -> Turn:
        """One update, from the gradients of all the batches."""
        runner = runner_for(ModelCase("fine-tuning step", self.subject, self.device, None), contender)
        model = runner.model.train()
        batches, tokens = _batches(self, contender)
        labelled = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        with runner.resident():
            synchronize(self.device)
            start, losses = time.perf_counter(), []
            for batch, count in zip(batches, labelled, strict=True):
                losses.append(model(**batch).loss * count / sum(labelled))
                losses[-1].backward()
            synchronize(self.device)
            seconds = time.perf_counter() - start
            gradient = model.model.language_model.layers[0].self_attn.v_proj.weight.grad
            return Turn(seconds, {"tokens": tokens}, answers=sample(torch.stack(losses).sum(), gradient))


@functools.cache
def _batches(case: TrainingCase, contender: str) -> tuple[list[dict[str, Any]], int]:
    """On the device, as a data loader would have them ready. Also counts the tokens that are not padding."""
    description = case.subject.description
    config = new_config(description)
    lengths, sides = long_tailed(_BATCHES * case.budget // _SHORTEST, case.budget, description)
    costs = lengths + (sides**2 * rates(description)[0]).ceil()
    fitting = (costs <= case.budget).nonzero().flatten()
    fitting = fitting[costs[fitting].cumsum(0) <= 0.97 * _BATCHES * case.budget]
    lengths, sides = lengths[fitting], sides[fitting]
    sampler = TokenBudgetSampler(lengths, case.budget, patches=sides**2, config=description)

    generator = torch.Generator().manual_seed(0)
    samples = [_sample(config, *sizes, generator) for sizes in zip(lengths.tolist(), sides.tolist(), strict=True)]
    collate, plan = (pack, list(sampler)) if contender == "accel" else (_padded, _in_order(len(samples), len(sampler)))
    batches = [collate([samples[index] for index in batch], config) for batch in plan]
    return tree_map_only(Tensor, lambda tensor: tensor.to(case.device), batches), int(lengths.sum())


def _sample(config: Any, length: int, side: int, generator: torch.Generator) -> dict[str, Tensor]:
    vision = config.vision_config
    first_special = min(config.vision_start_token_id, config.image_token_id, config.video_token_id)
    ids = torch.randint(first_special, (length,), generator=generator)
    media = {}
    if side:
        image = [config.image_token_id] * (side // vision.spatial_merge_size) ** 2
        ids[: len(image) + 2] = torch.tensor([config.vision_start_token_id, *image, config.vision_end_token_id])
        pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        media["pixel_values"] = torch.randn(side**2, pixels, generator=generator)
        media["image_grid_thw"] = torch.tensor([[1, side, side]])
    return {"input_ids": ids, "labels": ids.masked_fill(ids >= first_special, -100), **media}


def _padded(samples: list[dict[str, Tensor]], config: Any) -> dict[str, Any]:
    """To the longest of the batch, as the processor pads."""
    ids = pad_sequence([s["input_ids"] for s in samples], True)
    with_images = [s for s in samples if "pixel_values" in s]
    return {
        "input_ids": ids,
        "attention_mask": pad_sequence([torch.ones_like(s["input_ids"]) for s in samples], True),
        "labels": pad_sequence([s["labels"] for s in samples], True, -100),
        **{key: torch.cat([s[key] for s in with_images]) for key in ("pixel_values", "image_grid_thw") if with_images},
        **token_types(ids, config.image_token_id, config.video_token_id),
        "use_cache": False,
    }
