"""Packing by token budget against padding, on a long-tailed mix. Both make equally many batches of it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel._models._building import new_config
from accel._models._released import RELEASED, Description
from accel.batching import TokenBudgetSampler, pack
from accel.batching._sampler import rates
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.columns import TIMES, TOKENS_PER_SECOND, metric
from accel.benchmarks.runner.subject import new_sample, padded

PLANNED = [100_000, 1_000_000]  # samples; two sizes, to show the growth
_MODEL, _BUDGET, _RANKS = "Qwen3-VL-8B", 8192, 8  # for planning, which runs no model
_LEAST_BUDGET, _SHORTEST, _BATCHES = 128, 6, 2


def _cases(plan: BenchmarkPlan) -> list["PlanningCase | TrainingCase"]:
    training = [TrainingCase("training on the mix", subject, plan.device) for subject in plan.subjects()]
    return [*map(PlanningCase, PLANNED), *training]


def long_tailed(count: int, budget: int, description: Description) -> tuple[Tensor, Tensor]:
    """Log-normal lengths up to half the budget, and the side in patches of the image that every other sample has."""
    spread = torch.randn(count, generator=torch.Generator().manual_seed(0)).exp()
    lengths = (spread * max(budget / 20, 2 * _SHORTEST)).clamp(_SHORTEST, budget // 2).long()
    sides = (lengths / 3).sqrt().long() * description["vision_config"]["spatial_merge_size"]
    return lengths, sides * (torch.arange(count) % 2)


def _metrics(batches: list[list[int]], lengths: Tensor, patches: Tensor, is_padded: bool) -> dict[str, float]:
    """Counted. A step lasts as long as its slowest rank."""
    per_patch, per_pair = rates(RELEASED[_MODEL])
    members = torch.tensor([index for batch in batches for index in batch])
    batch = torch.repeat_interleave(torch.tensor(list(map(len, batches))))
    tokens, vision = lengths[members].double(), patches[members].double() * per_patch
    rows = tokens.new_zeros(len(batches)).scatter_reduce(0, batch, tokens, "amax")[batch] if is_padded else tokens
    paid = (rows + vision).sum() if is_padded else len(batches) * _BUDGET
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
    size = f"{_MODEL}, a budget of {_BUDGET} tokens, {_RANKS} ranks"
    implementations = ("stock", "accel")

    @property
    def name(self) -> str:
        return f"planning {self.samples:,} samples"

    def warm_up(self, implementation: Implementation) -> Turn:
        lengths, sides = long_tailed(self.samples, _BUDGET, RELEASED[_MODEL])
        sampler = self._sampler(lengths, sides)
        batches = list(sampler) if implementation.is_accel else _in_order(self.samples, len(sampler))
        return Turn(None, _metrics(batches, lengths, sides**2, is_padded=not implementation.is_accel))

    def turn(self, implementation: Implementation) -> Turn:
        if not implementation.is_accel:  # stock makes no plan
            return Turn()
        mix = long_tailed(self.samples, _BUDGET, RELEASED[_MODEL])
        seconds, _ = timed(lambda: list(self._sampler(*mix)), torch.device("cpu"))
        return Turn(seconds)

    def _sampler(self, lengths: Tensor, sides: Tensor) -> TokenBudgetSampler:
        return TokenBudgetSampler(lengths, _BUDGET, patches=sides**2, config=RELEASED[_MODEL], ranks=_RANKS)


class TrainingCase(ModelCase):
    implementations = ("stock", "accel")

    @property
    def budget(self) -> int:
        return max(_LEAST_BUDGET, self.subject.tokens)

    @property
    def size(self) -> str:
        return self.subject.size_with(f"a budget of {self.budget} tokens")

    def warm_up(self, implementation: Implementation) -> Turn:
        with accel_at_work(implementation) as evidence:
            turn = self.turn(implementation)
        return Turn(None, turn.metrics, evidence.note, turn.answers)

    def turn(self, implementation: Implementation) -> Turn:
        """One update, from the gradients of all the batches."""
        resident = self.resident(implementation)
        model = resident.model.train()
        batches, tokens = _batches(self, implementation)
        labelled = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]

        def update() -> list[Tensor]:
            losses = []
            for batch, count in zip(batches, labelled, strict=True):
                losses.append(model(**batch).loss * count / sum(labelled))
                losses[-1].backward()
            return losses

        with resident.on_device():
            seconds, losses = timed(update, self.device)
            gradient = model.model.language_model.layers[0].self_attn.v_proj.weight.grad
            return Turn(seconds, {"tokens": tokens}, answers=sample(torch.stack(losses).sum(), gradient))


@functools.cache
def _batches(case: TrainingCase, implementation: Implementation) -> tuple[list[dict[str, Any]], int]:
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
    grids = [[[1, side, side]] if side else [] for side in sides.tolist()]
    samples = [new_sample(config, *sizes, generator) for sizes in zip(lengths.tolist(), grids, strict=True)]
    collate = pack if implementation.is_accel else padded
    plan = list(sampler) if implementation.is_accel else _in_order(len(samples), len(sampler))
    # As plain dicts, since `tree_map_only` does not look inside the subclass that `pack` returns.
    batches = [{"use_cache": False, **collate([samples[index] for index in batch], config)} for batch in plan]
    return tree_map_only(Tensor, lambda tensor: tensor.to(case.device), batches), int(lengths.sum())


SUITE = Suite(
    "batching",
    "Compare batches that are packed to a token budget with padded batches.",
    _cases,
    title="Packed and padded batches, with times measured and waste counted",
    columns={
        **TIMES,
        "useful tokens/s": TOKENS_PER_SECOND,
        "wasted": metric("waste", "{:.1%}".format),
        "rank imbalance": metric("imbalance", "{:.1%}".format),
    },
    legend={
        "useful tokens/s": "The tokens trained on in a second, not counting padding.",
        "wasted": "The share of the work that goes to padding, or of the token budget that stays unused.",
        "rank imbalance": "How much more work the busiest rank of a step has than the average rank.",
    },
    rounds=3,
    rounds_on_a_cpu=2,
)
