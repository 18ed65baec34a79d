"""TRL's GRPO and RLOO shuffle a rank's rows before they cut them into micro-batches.

The shuffle still runs, so the random state is stock's. This can go once TRL shuffles whole groups.
"""

import math
import weakref
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from accel._internal import Probe, is_on, note_run
from accel.patches.trainers.groups import account
from accel.patches.trainers.groups.dealing import Part, Row, Rows, alike, cut, joined
from accel.patches.trainers.groups.sharing import has_only_fallen_back, why_no_sharing
from accel.patches.trainers.groups.trl_loss import new_probe, why_not_any_order
from accel.patches.trainers.releases import TRL
from accel.plugin import Patch, Refusal, note_refusal, rewrite

Batch = dict[str, Any]
_TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}
_SHUFFLE = "BATCH = shuffle_sequence_dict(BATCH)"
_SPLIT = [
    f"{target} = split_tensor_dict(BATCH, self.args.steps_per_generation)"
    for target in ("PARTS", "self._buffered_inputs")
]
_SERVE = "INPUTS = self._buffered_inputs[self._step % self.args.steps_per_generation]"
_ROWS = "accel_rows"  # a column of the batch, from the shuffle to the split
_MIXED = Refusal(
    "unsupported",
    "some sequences",
    "of the batch have no image, so grouping by prompt could give one rank a text-only micro-batch (pass "
    "mixed_batches=True)",
)
# For each trainer: the optimiser step of its latest micro-batch, and its count of micro-batches as that step began.
_latest: weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], int]] = weakref.WeakKeyDictionary()


def _follow_the_rows(module: ModuleType) -> None:
    path = f"{_TRAINERS[module.__name__]}._prepare_inputs"
    rewrite(module, path, pattern=_SHUFFLE, template="BATCH = tag(self, BATCH)\n...", helpers={"tag": _tagged})
    deal = partial(_dealt, new_probe())
    rewrite(module, path, pattern=_SPLIT, template="BATCH = deal(self, BATCH)\n...", helpers={"deal": deal})
    rewrite(module, path, pattern=_SERVE, template="note_step(self)\n...", helpers={"note_step": _step_began_at})


def _keep_groups(module: ModuleType) -> None:
    _follow_the_rows(module)
    path, helpers = f"{_TRAINERS[module.__name__]}._prepare_inputs", {"keep": partial(_kept, module.__name__)}
    rewrite(module, path, pattern=_SHUFFLE, template="...\nBATCH = keep(self, BATCH)", helpers=helpers)


def _tagged(trainer: Any, batch: Batch) -> Batch:
    """The sampler repeats each example, over the ranks' rows end to end. An environment may change a prompt."""
    prompts, answers = (batch[name].sum(1).tolist() for name in ("prompt_mask", "completion_mask"))
    first = trainer.accelerator.process_index * len(prompts)
    rows = []
    for index, ids in enumerate(batch["prompt_ids"].tolist()):
        group = (first + index) // trainer.num_generations, hash(tuple(ids))
        rows.append(Row(group, prompts[index], prompts[index] + answers[index]))
    return batch | {_ROWS: rows}


def _step_began_at(trainer: Any) -> int:
    step = id(trainer.state), trainer.state.global_step
    if trainer not in _latest or _latest[trainer][0] != step:
        _latest[trainer] = step, trainer._step
    return _latest[trainer][1]


def _steps(trainer: Any, rows: Rows) -> list[Part]:
    """The positions in the batch whose rows share an optimiser step, in every iteration over the batch."""
    count, iterations = trainer.args.steps_per_generation, trainer.num_iterations
    # The end of an epoch, or an interruption, shifts the steps against the batches. None begins within such a span.
    span = math.gcd(trainer.args.gradient_accumulation_steps, count * iterations, _step_began_at(trainer))
    size = len(rows.all) // count
    return alike(rows.all, lambda position: tuple((i * count + position // size) // span for i in range(iterations)))


def _in_whole_groups(rows: Rows, steps: list[Part]) -> list[Part]:
    """The groups fill the steps, in the shuffle's order. Within a step the rows stay shuffled."""
    order = joined(rows.groups(rows.all))
    return [sorted(order[position] for position in step) for step in steps]


def _kept(module: str, trainer: Any, batch: Batch) -> Batch:
    rows = Rows(batch[_ROWS])
    steps = _steps(trainer, rows)
    if len(steps) > 1 and note_refusal("keep_groups", _why_mixed(trainer, batch)):
        return batch
    note_run("keep_groups", module)
    return _permuted(batch, joined(_in_whole_groups(rows, steps)))


def _dealt(probe: Probe, trainer: Any, batch: Batch) -> Batch:
    rows, batch = Rows(batch[_ROWS]), {name: value for name, value in batch.items() if name != _ROWS}
    if not is_on("compact") or note_refusal("compact", why_no_sharing(trainer.model)):
        return batch
    size, steps = len(rows.all) // trainer.args.steps_per_generation, _steps(trainer, rows)

    def micro_batches(steps: list[Part]) -> list[Part]:
        return [part for step in steps for part in rows.deal(step, len(step) // size)]

    stock, ours = cut(rows.all, size), micro_batches(steps)
    # Where nothing is shared, TRL's order is the better: it leaves the least padding.
    gains = rows.shared(*ours) > rows.shared(*stock) and not has_only_fallen_back()
    is_refused = gains and note_refusal("compact", why_not_any_order(probe, trainer) or _why_mixed(trainer, batch))
    chosen = ours if gains and not is_refused else stock
    at_best = ours if is_on("keep_groups") else micro_batches(_in_whole_groups(rows, steps))
    account.count(rows.tokens(rows.all), rows.shared(*chosen), rows.shared(*ours), rows.shared(*at_best))
    return batch if chosen is stock else _permuted(batch, joined(chosen))


def _why_mixed(trainer: Any, batch: Batch) -> Refusal | None:
    """The shuffle may have given every micro-batch an image. A rank that skips the tower leaves the others waiting."""
    kinds = {bool(images) for images in batch.get("images") or batch.get("num_images") or ()}
    return _MIXED if len(kinds) > 1 and trainer.accelerator.num_processes > 1 and not is_on("mixed_batches") else None


def _permuted(batch: Batch, order: Part) -> Batch:
    def permute(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[order] if column.dim() else column
        return None if column is None else [column[number] for number in order]

    return {name: permute(column) for name, column in batch.items()}


_compact = partial(
    Patch,
    "compact",
    tested_with=TRL,
    without="TRL spreads the completions of one prompt over micro-batches, so compact saves less",
)
_keep = partial(
    Patch,
    "keep_groups",
    tested_with=TRL,
    without="TRL spreads the completions of one prompt over several optimiser steps",
)
PATCHES = [
    *(_compact(module, _follow_the_rows) for module in _TRAINERS),
    *(_keep(module, _keep_groups, opt_in=True, advice=account.advise) for module in _TRAINERS),
]
