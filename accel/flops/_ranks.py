"""The work of all ranks together, in which a batch that several of them hold counts once."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import distributed

from accel.flops._batch import Work


@dataclass(frozen=True)
class Parallelism:
    tensor: int
    """How many ranks split each weight."""
    sequence: int
    """How many ranks split each row, by context or sequence parallelism."""
    is_complete: bool
    """Whether all else is data parallelism. A trainer with a loader of its own may group the ranks as it likes."""

    @classmethod
    def of(cls, trainer: Any, args: Any, model: Any, loader: Any) -> "Parallelism":
        config = getattr(getattr(trainer, "accelerator", None), "parallelism_config", None)
        config = config or getattr(args, "parallelism_config", None)
        tensor, context, sequence = (getattr(config, f"{kind}_size", None) or 1 for kind in ("tp", "cp", "sp"))
        tensor = max(tensor, trainer.get_tp_size() if trainer else getattr(model, "_tp_size", None) or 1)
        is_accelerates = any(kind.__module__.startswith("accelerate.") for kind in type(loader).__mro__)
        return cls(tensor, context * sequence, is_accelerates)


def rates(work: Work, seconds: float, parallelism: Parallelism) -> tuple[float, float, float, int]:
    """The tokens, FLOPs and shared tokens of a second, and the number of ranks. Every rank has to call it."""
    ranks: list[Any] = [(work, seconds)]
    if distributed.is_available() and distributed.is_initialized():
        ranks *= distributed.get_world_size()
        distributed.all_gather_object(ranks, (work, seconds))
    # The ranks of one batch are neighbours. Data-parallel ones each do their own work, even on equal batches.
    together = parallelism.tensor * parallelism.sequence
    group = together if parallelism.is_complete else len(ranks)
    holders = Counter((rank // group, each.digest) for rank, (each, _) in enumerate(ranks))
    tokens = flops = shared = 0.0
    for rank, (each, time) in enumerate(ranks):
        copies = max(parallelism.tensor, holders[rank // group, each.digest])
        tokens += each.tokens / copies / time
        shared += each.shared / copies / time
        # Ranks that split the text each get all of its images.
        flops += (each.text / copies + each.towers / max(copies, together)) / time
    return tokens, flops, shared, len(ranks)
