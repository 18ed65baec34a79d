import heapq
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence, Set
from numbers import Integral, Number
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from accel import flops
from accel.batching._values import as_list
from accel.flops._config import get

_LEAST_GROWTH = 0.005  # of the number of batches, after a plan that did not fit; it bounds the attempts
_LARGEST_COUNT = 1 << 40  # so that no sum overflows


class TokenBudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` that fills each batch up to a budget of tokens, instead of a fixed number of samples.

    An epoch contains every sample exactly once, and all epochs have the same number of steps. Each step has one batch
    for each rank, and those batches take about equal work. Iterating yields each batch as a list of sample indices, and
    `len` gives the number of batches that it yields.

    Args:
        lengths: The number of tokens in each sample, including image, video and audio placeholders, in the order of the
            data set.
        budget: The most that one batch may cost, in tokens.
        patches: The number of image and video patches in each sample, which are the rows of `pixel_values` and
            `pixel_values_videos`. They cost as much as the number of text tokens that take the same arithmetic.
        config: The model's config, which gives the cost of patches and of attention. It is required with `patches`.
        ranks: The number of data-parallel ranks.
        rank: The rank whose batches to yield. By default, the batches of all ranks are yielded in turn. Keep the
            default under accelerate and `Trainer`, which shard the sampler themselves.
        seed: The seed for shuffling. It must be the same on every rank.

    Raises:
        ValueError: If an argument is invalid, one sample exceeds the budget, or the samples cannot give every rank the
            same number of batches.

    Example::

        sampler = accel.batching.TokenBudgetSampler(lengths, budget=8192)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collator)
    """

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        budget: int,
        *,
        patches: Sequence[int] | Tensor | None = None,
        config: Any = None,
        ranks: int = 1,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        for name, value in (("budget", budget), ("ranks", ranks)):
            if not (isinstance(value, int | Integral) and value > 0):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(seed, int | Integral):  # None and strings hash differently in each process
            raise ValueError(f"seed must be an integer, the same on every rank, not {seed!r}")
        budget, ranks, seed = int(budget), int(ranks), int(seed)
        if rank is not None and rank not in range(ranks):
            raise ValueError(f"rank must be from 0 to {ranks - 1} when ranks is {ranks}, not {rank!r}")
        if patches is not None and config is None:
            raise ValueError("pass the model's config along with patches, so that their cost can be estimated")
        tokens = _counts("lengths", lengths, least=1)
        vision = torch.zeros_like(tokens) if patches is None else _counts("patches", patches, least=0)
        if len(vision) != len(tokens):
            raise ValueError(f"there are {len(tokens)} lengths, but {len(vision)} counts of patches")

        per_patch, per_pair = (0.0, 0.0) if config is None else rates(config)
        if vision.any() and not per_patch:
            raise ValueError(
                "there are patches, but the config has no Qwen vision encoder from which to estimate their cost"
            )
        self._costs = tokens + (vision.double() * per_patch).ceil().long()
        self._work = self._costs + tokens.double() ** 2 * per_pair
        if over := (self._costs > budget).nonzero().flatten().tolist():
            first, *rest = over
            others = f" Other samples exceed it too ({len(rest)} in all), such as {rest[:5]}." if rest else ""
            raise ValueError(
                f"sample {first} costs {self._costs[first]} tokens ({tokens[first]} tokens and "
                f"{vision[first]} patches), which exceeds the budget of {budget}.{others}"
            )
        self._ranks, self._rank, self._seed, self._epoch = ranks, rank, seed, 0
        # Planned once, by cost alone, so that every epoch has the same number of steps.
        self._slots = torch.tensor(_plan(self._costs.sort(descending=True)[0].tolist(), budget, ranks), device="cpu")
        self._sizes = self._slots.bincount()

    def set_epoch(self, epoch: int) -> None:
        """Selects the shuffle of an epoch. In your own training loop, call it on every rank before each epoch.

        Args:
            epoch: The number of the epoch.
        """
        self._epoch = int(epoch)

    @property
    def sampler(self) -> "TokenBudgetSampler":
        """This sampler itself. accelerate looks here for `set_epoch` after it has sharded a batch sampler."""
        return self

    def __len__(self) -> int:
        return len(self._sizes) // (1 if self._rank is None else self._ranks)

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(hash((self._seed, self._epoch)))

        def shuffled(count: int) -> Tensor:
            return torch.randperm(count, generator=generator, device="cpu")

        samples = shuffled(len(self._costs))  # so that those of equal cost trade places
        samples = samples[self._costs[samples].argsort(descending=True, stable=True)]
        work = self._slots.bincount(self._work[samples])
        steps = work.argsort(stable=True).view(-1, self._ranks)
        steps = steps[shuffled(len(steps))]
        members, ends = samples[self._slots.argsort(stable=True)], [0, *self._sizes.cumsum(0).tolist()]
        for batch in (steps.flatten() if self._rank is None else steps[:, self._rank]).tolist():
            yield members[ends[batch] : ends[batch + 1]].tolist()


def rates(config: Any) -> tuple[float, float]:
    """In text tokens: the work of a patch, and of attention for each unit of a sample's squared length."""
    try:
        one = flops.count(config, [1], [[1, 1, 1]])
    except ValueError:
        return _estimated_rates(config)
    token = one.text_linear + one.delta_rule + one.lm_head
    return one.vision_linear / token, one.text_attention / token


def _estimated_rates(config: Any) -> tuple[float, float]:
    """A transformer's layer multiplies each token by about 12 squares of its width."""
    text, vision = get(config, "text_config", None) or config, get(config, "vision_config", None)
    width, vision_width = get(text, "hidden_size"), get(vision, "embed_dim", 0) or get(vision, "hidden_size", 0)
    return get(vision, "depth", 0) * vision_width**2 / (get(text, "num_hidden_layers") * width**2), 1 / (12 * width)


def _counts(name: str, values: Sequence[int] | Tensor, least: int) -> Tensor:
    rule = f"{name} must hold one integer for each sample"
    if isinstance(values, Mapping | Set | Number) or values is None or getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{rule}, in the data set's order, as a list or a column, but it is {reprlib.repr(values)}")
    if not (items := as_list(values)):
        raise ValueError(f"{rule}, but it is empty")
    are_plain = set(map(type, items)) == {int} and max(map(abs, items)) < _LARGEST_COUNT  # the quick and usual case
    counts = items if are_plain else list(map(_count, items))
    if None in counts:
        first = counts.index(None)
        raise ValueError(f"{rule}, but sample {first} has {reprlib.repr(items[first])}")
    found = torch.tensor(counts, device="cpu")
    if found.min() < least:
        raise ValueError(f"sample {found.argmin()} has {found.min()} in {name}, which must be at least {least}")
    return found


def _count(item: Any) -> int | None:
    """Whole floats count, since pandas turns a column to floats if it has a gap."""
    try:
        count = int(item)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return count if count == item and abs(count) < _LARGEST_COUNT and not isinstance(item, bool) else None


def _plan(costs: list[int], budget: int, ranks: int) -> list[int]:
    """The batch of each cost, in about as few whole steps as hold them all."""
    most = len(costs) // ranks * ranks
    wanted = max(sum(costs) / budget, sum(2 * cost > budget for cost in costs))
    while most:
        batches = min(most, math.ceil(wanted / ranks) * ranks)
        slots, left_over = _deal(costs, budget, batches)
        if not left_over:
            return slots
        if batches == most:
            break
        wanted = batches + max(left_over / budget, batches * _LEAST_GROWTH)
    raise ValueError(
        f"{len(costs)} samples cannot give {ranks} ranks equally many batches within a budget of {budget}, "
        "unless some are dropped or repeated. Raise the budget, or add samples"
    )


def _deal(costs: list[int], budget: int, batches: int) -> tuple[list[int], int]:
    """Each in turn, largest first, to the emptiest batch. Also gives the total of those that did not fit."""
    heap = list(range(batches))  # load * batches + batch, as one integer compares faster than a pair
    slots, left_over, full = [], 0, (budget + 1) * batches
    for cost in costs:
        if (loaded := heap[0] + cost * batches) < full:
            slots.append(heapq.heapreplace(heap, loaded) % batches)
        else:
            left_over += cost
    return slots, left_over
