"""verl's FSDP engine cuts a rank's rows into micro-batches by their order or their lengths, and not by their prompts.

This can go once it keeps a group together, and counts a shared token once.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import distributed

from accel._internal import Probe, current, entered
from accel.patches.trainers.groups import account
from accel.patches.trainers.groups.dealing import Budget, Part, Rows, cut
from accel.patches.trainers.groups.sharing import UNPROVEN, expecting, why_no_sharing, why_not_larger
from accel.patches.trainers.groups.verl_loss import new_probe, why_not_any_order
from accel.patches.trainers.groups.verl_rows import column, rows_of, setting, tables
from accel.patches.trainers.releases import VERL
from accel.plugin import Patch, Refusal, note_refusal, reroute, rewrite

_MODULE = "verl.workers.engine.fsdp.transformer_impl"
# The trainer's process sees neither the model nor the loss. It asks by a setting, and is answered among the metrics.
QUESTION, ANSWER = "accel_steps", "accel_order"
NO_SHARING, SHARES, ANY_ORDER = range(3)
# The pixels, the embeddings and the last hidden states still have every row.
_MOST_BUDGETS = 3
_FORCED = Refusal(
    "unsupported",
    "force_group_size",
    "keeps neighbouring sequences together, so accel does not group sequences by prompt",
)
_MIXED = Refusal(
    "unsupported",
    "the sequences",
    "of the batch mix images and videos, so grouping by prompt could make the ranks call the vision encoder a "
    "different number of times",
)


@dataclass
class _Pass:
    """One call of `forward_backward_batch`: an optimiser step, or a pass without gradients."""

    engine: Any
    loss: Any
    answer: int = NO_SHARING
    plans: Iterator[tuple[int, int]] = field(default_factory=lambda: iter(()))
    """For each micro-batch to come: its tokens, and how many of them repeat a prompt."""
    parts: list[Part] | None = None
    """The rows of each micro-batch, unless they are stock's."""


def _enter(engine: Any, loss: Any) -> entered:
    return entered(_Pass(engine, loss))


def _regroup(module: ModuleType) -> None:
    path = "FSDPEngine.forward_backward_batch"
    rewrite(module, path, template="with enter_pass(self, loss_function): ...", helpers={"enter_pass": _enter})
    helpers: dict[str, Callable[..., Any]] = {
        "prepare_micro_batches": partial(_cut, new_probe()),
        "self.forward_step": _forward,
        "postprocess_batch_func": _collect,
    }
    for name, helper in helpers.items():
        reroute(module, path, {name: helper, f"{name}(**)": helper})


def _data_in(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return inspect.signature(function).bind(*args, **options).arguments["data"]


def _cut(probe: Probe, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Stock's cut comes first: it checks the batch, and stays wherever ours is refused or gains nothing."""
    micro_batches, indices = stock(*args, **options)
    call, data = current(_Pass), _data_in(stock, *args, **options)
    if call is None or (rows := rows_of(data)) is None:
        return micro_batches, indices
    model = call.engine.module
    if not (refusal := why_no_sharing(model) or _why_mixed(data)):
        is_forced = setting(data, "force_group_size", 1) > 1
        refusal = _FORCED if is_forced else why_not_any_order(probe, call.loss, data)
        call.answer = SHARES if refusal else ANY_ORDER

    theirs = indices or cut(rows.all, len(micro_batches[0]))
    if indices:
        ours, is_refused = _within_budget(rows, data, model, theirs, refusal is not None)
    else:
        ours, is_refused = rows.deal(rows.all, len(theirs)), refusal is not None
    if len(ours) != len(theirs) or rows.shared(*ours) > rows.shared(*theirs):
        note_refusal("compact", refusal)
        call.parts = None if is_refused else ours
    if call.answer != NO_SHARING:
        chosen = call.parts or theirs
        call.plans = ((rows.tokens(part), rows.shared(part)) for part in chosen)
        account.count(rows.tokens(rows.all), rows.shared(*chosen), rows.shared(*ours), 0)
    if call.parts is None:
        return micro_batches, indices
    # verl is told that the rows are in order, since it restores an order only after dynamic batching.
    ends = accumulate(map(len, ours))
    in_order = [rows.all[end - len(part) : end] for part, end in zip(ours, ends, strict=True)]
    return [tables().index_select_tensor_dict(data, part) for part in ours], indices and in_order


def _why_mixed(data: Any) -> Refusal | None:
    """The tower is called once for each kind in a micro-batch, and verl's may all have had both."""
    names = {name for inputs in column(data, "multi_modal_inputs") or () for name in inputs or ()}
    return _MIXED if {"pixel_values", "pixel_values_videos"} <= names else None


def _within_budget(rows: Rows, data: Any, model: Any, theirs: list[Part], is_refused: bool) -> tuple[list[Part], bool]:
    """As many micro-batches as every other rank has, or `theirs` on all ranks. Then, whether any rank has refused."""
    can_gain = rows.shared(rows.all) > 0
    doubt = why_not_larger(model, _MODULE) if can_gain else None
    any_gains, any_refuses, any_doubts = _most(can_gain, is_refused, doubt is not None)
    if not any_gains:
        return theirs, False
    note_refusal("compact", None if is_refused or doubt is UNPROVEN else doubt)
    tokens = setting(data, "max_token_len_per_gpu") * setting(data, "sp_size", 1)
    budget = Budget(rows, tokens, tokens * (1 if any_doubts else _MOST_BUDGETS))
    parts = budget.fewest(rows.all)
    count, fewest_rows = map(abs, _most(len(parts), -len(rows.all)))
    return budget.spread(parts, count) if count <= fewest_rows else theirs, bool(any_refuses)


def _most(*values: int) -> list[int]:
    """Over all ranks: those of one Ulysses group hold the same rows, and must cut them alike."""
    found = torch.tensor(values, dtype=torch.int32, device=sys.modules["verl.utils.device"].get_device_name())
    distributed.all_reduce(found, distributed.ReduceOp.MAX)
    return found.tolist()


def _forward(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if (call := current(_Pass)) is None:
        return stock(*args, **options)
    with expecting(call.engine.module, *next(call.plans, (0, 0))):
        return stock(*args, **options)


def _collect(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    output, call, data = stock(*args, **options), current(_Pass), _data_in(stock, *args, **options)
    if call is None:
        return output
    if call.parts:
        restore = sys.modules["verl.utils.seqlen_balancing"].restore_dynamic_batch
        output["model_output"] = {name: restore(rows, call.parts) for name, rows in output["model_output"].items()}
    if question := setting(data, QUESTION):
        # The trainer may move rows only within a step, so it must have foreseen which rows this one holds.
        is_foreseen = sum(setting(data, "global_token_num") or ()) in question["tokens"]
        output["metrics"][ANSWER] = [call.answer if is_foreseen else min(call.answer, SHARES)]
    return output


_WITHOUT = "verl spreads the completions of one prompt over micro-batches, so compact saves less"
PATCHES = [Patch("compact", _MODULE, _regroup, tested_with=VERL, without=_WITHOUT)]
