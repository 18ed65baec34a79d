"""verl's trainers deal rows to ranks by length. Each call of the workers gets them dealt by prompt instead.

An update keeps each row in its optimiser step, and the trainer's own batch keeps its order. This can go once
`_balance_batch` deals whole groups.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from accel._internal import current, entered, warn_once
from accel.patches.trainers.groups import account
from accel.patches.trainers.groups.dealing import Part, Rows, cut, inverse, joined
from accel.patches.trainers.groups.verl_engine import ANSWER, ANY_ORDER, NO_SHARING, QUESTION
from accel.patches.trainers.groups.verl_rows import is_keyed, rows_of, setting, tables
from accel.patches.trainers.releases import VERL
from accel.plugin import Patch, Refusal, note_refusal, reroute, rewrite

TRAINERS = {"verl.trainer.ppo.v1.trainer_base": "PPOTrainer", "verl.trainer.ppo.ray_trainer": "RayPPOTrainer"}
_SHUFFLED = Refusal(
    "unsupported",
    "actor.shuffle",
    "makes each rank choose its own sequences for a step, so accel cannot move them between ranks",
)
_UNCONFIRMED = Refusal(
    "absent", "the workers", "have not confirmed that sequences can move between ranks without changing the loss"
)
_answers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the workers' latest, by trainer


@dataclass(frozen=True)
class _Call:
    trainer: Any

    def ranks(self, role: str) -> int:
        """Data parallel ones. The batch is cut into as many consecutive parts."""
        workers = self.trainer.actor_rollout_wg if role == "actor" else self.trainer.ref_policy_wg
        return int(max(workers._dispatch_info.get(role) or workers._query_dispatch_info(role))) + 1

    def may_share(self, role: str) -> bool:
        strategy = self.trainer.config.actor_rollout_ref[role].get("strategy")
        return strategy in ("fsdp", "fsdp2") and _answers.get(self.trainer, NO_SHARING) != NO_SHARING


def _enter(trainer: Any) -> entered:
    return entered(_Call(trainer))


def _regroup(module: ModuleType) -> None:
    by_actor = {"self.actor_rollout_wg.compute_log_prob": _score_actor}
    calls: dict[str, dict[str, Any]] = {
        "_compute_old_log_prob": by_actor,
        "_compute_ref_log_prob": by_actor | {"self.ref_policy_wg.compute_ref_log_prob": _score_reference},
        "_update_actor": {"self.actor_rollout_wg.update_actor": _update},
    }
    for method, helpers in calls.items():
        path = f"{TRAINERS[module.__name__]}.{method}"
        rewrite(module, path, template="with enter_call(self): ...", helpers={"enter_call": _enter})
        reroute(module, path, helpers)


def _score(role: str, workers: Callable[..., Any], batch: Any, *args: Any, **options: Any) -> Any:
    """Without a loss, any rank may take any row."""
    call = current(_Call)
    rows = rows_of(batch) if call and call.may_share(role) and not setting(batch, "compute_loss", True) else None
    if call is None or rows is None or len(rows.all) % call.ranks(role):
        return workers(batch, *args, **options)
    theirs = cut(rows.all, len(rows.all) // call.ranks(role))
    if (ours := _faster(rows, theirs)) is theirs:
        return workers(batch, *args, **options)
    output = workers(_selected(batch, joined(ours)), *args, **options)
    return output.select_keys(batch.keys) if is_keyed(batch) else _selected(output, inverse(joined(ours)))


def _score_actor(workers: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _score("actor", workers, *args, **options)


def _score_reference(workers: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _score("ref", workers, *args, **options)


def _faster(rows: Rows, theirs: list[Part]) -> list[Part]:
    """The parts of the ranks, which all wait for the slowest."""
    ours = rows.deal(joined(theirs), len(theirs))
    gains = rows.shared(*ours) > 0 and max(map(rows.work, ours)) < max(map(rows.work, theirs))
    return ours if gains else theirs


def _selected(batch: Any, order: Part) -> Any:
    if is_keyed(batch):
        return batch.select_keys([batch.keys[number] for number in order])
    return tables().index_select_tensor_dict(batch, order)


def _update(workers: Callable[..., Any], batch: Any, *args: Any, **options: Any) -> Any:
    call, rows, size = current(_Call), rows_of(batch), setting(batch, "mini_batch_size")
    if call is None or rows is None or not size or len(rows.all) % size or size % call.ranks("actor"):
        return workers(batch, *args, **options)
    ranks = call.ranks("actor")
    by_rank = [cut(part, size // ranks) for part in cut(rows.all, len(rows.all) // ranks)]
    steps = [list(step) for step in zip(*by_rank, strict=True)]
    is_shuffled = len(steps) > 1 and setting(batch, "dataloader_kwargs", {}).get("shuffle")
    ours = [_faster(rows, step) for step in steps]
    answer = _answers.get(call.trainer)
    chosen = ours if answer == ANY_ORDER and not is_shuffled else steps
    if chosen != ours and answer is not None:
        note_refusal("compact", _SHUFFLED if is_shuffled else _UNCONFIRMED)

    order = joined(step[rank] for rank in range(ranks) for step in chosen)
    sent, question = _selected(batch, order), {"tokens": [rows.tokens(joined(step)) for step in steps]}
    if is_keyed(sent):
        sent.extra_info[QUESTION] = question
    else:
        tables().assign_non_tensor_data(sent, QUESTION, question)
    output = workers(sent, *args, **options)
    _answers[call.trainer] = min(tables().get(output, "metrics").pop(ANSWER, [NO_SHARING]))
    if _answers[call.trainer] != NO_SHARING and not is_shuffled:
        _count(rows, chosen, ours)
    return output


def _count(rows: Rows, chosen: list[list[Part]], ours: list[list[Part]]) -> None:
    """What is lost between ranks and steps. Each worker counts what it loses between its micro-batches."""
    shared, within_steps = (sum(rows.shared(*step) for step in steps) for steps in (chosen, ours))
    at_best = rows.shared(*rows.deal(rows.all, len(ours) * len(ours[0])))
    account.count(rows.tokens(rows.all), shared, within_steps, at_best)
    if account.would_pay():  # under Ray, nobody prints this process's status
        warn_once(
            "verl spreads the completions of one prompt over several optimiser steps, so compact saves little. Turn "
            "on keep_groups to keep them in one step"
        )


_WITHOUT = "verl spreads the completions of one prompt over the ranks, so compact saves little"
PATCHES = [Patch("compact", module, _regroup, tested_with=VERL, without=_WITHOUT) for module in TRAINERS]
