"""`keep_groups` under verl: a group stays in one optimiser step, and on one rank.

The order is the same with and without `compact`, so that the two runs can be compared.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch

from accel._internal import note_run
from accel.patches.trainers.groups.dealing import Part, Rows, joined
from accel.patches.trainers.groups.verl_rows import rows_of
from accel.patches.trainers.groups.verl_trainer import TRAINERS
from accel.patches.trainers.releases import VERL
from accel.plugin import Patch, Refusal, note_refusal, reroute, rewrite

_WORKERS = "verl.workers.engine_workers"
_ORDER = "[ROW for PART in PARTS for ROW in PART]"
_REORDER = [f"BATCH.reorder({_ORDER})", f"ORDER = torch.tensor({_ORDER})\nBATCH.reorder(ORDER)"]
_NO_PROMPTS = Refusal("unsupported", "the batch", "does not mark where each prompt ends and its completion begins")


def _balance_groups(module: ModuleType) -> None:
    path, helpers = f"{TRAINERS[module.__name__]}._balance_batch", {"keep": partial(_kept, module.__name__)}
    rewrite(module, path, pattern=_REORDER, template="PARTS = keep(self, BATCH, PARTS)\n...", helpers=helpers)


def _kept(module: str, trainer: Any, batch: Any, by_rank: list[Part]) -> list[Part]:
    """The steps get about equal work, so that none has only the long answers. A worker takes them in turn."""
    if (rows := rows_of(batch)) is None:
        note_refusal("keep_groups", _NO_PROMPTS)
        return by_rank
    note_run("keep_groups", module)
    if not rows.shared(rows.all):
        return by_rank
    config, ranks = trainer.config.actor_rollout_ref, len(by_rank)
    size = config.actor.ppo_mini_batch_size * config.rollout.n
    # A batch that is no whole number of steps is one for the critic alone.
    count = 1 if len(rows.all) % size or size % ranks else len(rows.all) // size
    steps = [rows.deal(step, ranks) for step in rows.deal(rows.all, count)]
    return [joined(step[rank] for step in steps) for rank in range(ranks)]


def _shuffle_groups(module: ModuleType) -> None:
    reroute(module, "TrainingWorker.train_mini_batch", {"tu.make_iterator": _mini_batches})


def _mini_batches(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`actor.shuffle` then shuffles a rank's groups, and not its rows."""
    given = inspect.signature(stock).bind(*args, **options).arguments
    loader = given.get("dataloader_kwargs") or {}
    rows = rows_of(given["tensordict"]) if loader.get("shuffle") and given.get("seed") is not None else None
    if rows is None or not rows.shared(rows.all):
        return stock(*args, **options)
    note_run("keep_groups", _WORKERS)
    sampler = _ShuffledGroups(rows, torch.Generator().manual_seed(given["seed"]))
    return stock(**given | {"dataloader_kwargs": loader | {"shuffle": False, "sampler": sampler}})


@dataclass(frozen=True)
class _ShuffledGroups:
    rows: Rows
    generator: torch.Generator

    def __len__(self) -> int:
        return len(self.rows.all)

    def __iter__(self) -> Iterator[int]:
        groups = self.rows.groups(self.rows.all)
        for index in torch.randperm(len(groups), generator=self.generator).tolist():
            yield from groups[index]


_keep = partial(
    Patch,
    "keep_groups",
    tested_with=VERL,
    without="verl spreads the completions of one prompt over several optimiser steps",
)
PATCHES = [*(_keep(module, _balance_groups) for module in TRAINERS), _keep(_WORKERS, _shuffle_groups)]
