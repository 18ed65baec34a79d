"""verl's trainers and FSDP engine under `compact` and `keep_groups`, on two gloo ranks. `nox -s verl` runs them."""

import functools
import importlib.util

import pytest
import torch
from groups import verl_jobs
from groups.verl_jobs import ANSWERS
from ranks.launcher import Ranks

from accel.patches.trainers.groups import verl_loss
from documented_runs import save_checkpoint
from helpers import assert_close

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("transfer_queue"), reason="verl's trainers are not installed"),
]
BUDGET = 160  # two rows, or a group that shares its prompt
ALL = "compact fused_loss"
# A training step's passes are the old log-probs, the reference's, and two updates.
SCORES, UPDATES, SECOND_STEP = (4, 5), (2, 3, 6, 7), (4, 5, 6, 7)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(ranks, checkpoint):
    return functools.partial(ranks.run, verl_jobs.train, checkpoint)


def micro_batches(run, *passes):
    return [rows for rank in run for index in passes for rows in rank["passes"][index]]


def rows_by_step(run):
    return [sorted(row for rows in micro_batches(run, index) for row in rows) for index in UPDATES]


def prompts_computed(run, *passes):
    return sum(len({row // ANSWERS for row in rows}) for rows in micro_batches(run, *passes))


def largest(run, *passes):
    """The most tokens of a micro-batch: in all, and with each prompt once."""
    sizes = [(sum(map(run[0]["lengths"].get, rows)), rows) for rows in micro_batches(run, *passes)]
    repeats = [len(rows) - len({row // ANSWERS for row in rows}) for _, rows in sizes]
    return max(n for n, _ in sizes), max(n - run[0]["prompt"] * r for (n, _), r in zip(sizes, repeats, strict=True))


def assert_stocks_run(patched, stock):
    assert rows_by_step(patched) == rows_by_step(stock)
    assert [*map(len, patched[0]["passes"])] == [*map(len, patched[1]["passes"])]
    for ours, theirs in zip(patched, stock, strict=True):
        assert ours["metrics"] == theirs["metrics"]
        assert torch.equal(ours["random state"], theirs["random state"])
        assert_close(ours["logprobs"], theirs["logprobs"], 1e-4)
        assert_close(ours["update"], theirs["update"], 1e-3)


@pytest.mark.parametrize("budget", [None, BUDGET], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("kind", ["default", "older"])
def test_compact_regroups_and_gives_stocks_run(train, kind, budget):
    stock, patched = (train(patch, kind, budget) for patch in (None, ALL))
    assert_stocks_run(patched, stock)
    assert prompts_computed(patched, 6, 7) < prompts_computed(stock, 6, 7)
    assert prompts_computed(patched, *SCORES) == 2 * verl_jobs.PROMPTS
    assert patched[0]["status"].groups.lost_between_steps > 0


@pytest.mark.parametrize("kind", ["default", "older"])
def test_keep_groups_gives_one_run_with_and_without_compact(train, kind):
    kept, both = (train(patch, kind, BUDGET) for patch in ("keep_groups", f"keep_groups {ALL}"))
    assert_stocks_run(both, kept)
    assert [len({row // ANSWERS for row in rows}) for rows in rows_by_step(kept)] == [verl_jobs.PROMPTS // 2] * 4
    assert "compact=True" in kept[0]["status"].advice
    assert both[0]["status"].groups.lost_between_steps == 0
    # The first pass outside training, and the first in it, have to show that the model shares.
    assert largest(both, 0, 2)[0] <= BUDGET
    assert largest(both, *SECOND_STEP)[1] <= BUDGET < largest(both, 3)[0]
    assert prompts_computed(both, *SECOND_STEP) == 3 * verl_jobs.PROMPTS


STOCKS_BUDGET = {
    "logits": {"patch": "keep_groups compact"},
    "a hook on one rank": {"patch": f"keep_groups {ALL}", "meddle": verl_jobs.with_hook_on_one_rank},
}


@pytest.mark.parametrize("case", STOCKS_BUDGET)
def test_a_micro_batch_grows_only_on_evidence(train, case):
    assert largest(train(budget=BUDGET, **STOCKS_BUDGET[case]), *range(8))[0] <= BUDGET


def test_ulysses(train):
    """Both ranks hold the same rows."""
    options = {"budget": BUDGET // 2, "engine": {"ulysses_sequence_parallel_size": 2}}
    kept, both = (train(patch, **options) for patch in ("keep_groups", f"keep_groups {ALL}"))
    assert_stocks_run(both, kept)
    assert both[0]["passes"] == both[1]["passes"]
    assert not {cause for cause, _ in both[0]["fallbacks"]} - {"no gain"}, both[0]["status"].fallbacks
    assert largest(both, *SECOND_STEP)[1] <= BUDGET < largest(both, *SECOND_STEP)[0]


KEPT_IN_ORDER = {
    "loss_agg_mode": {"loss": {"loss_agg_mode": "seq-mean-token-sum-norm"}, "budget": BUDGET},
    "the loss function": {"meddle": verl_jobs.with_own_loss},
}


@pytest.mark.parametrize("subject", KEPT_IN_ORDER)
def test_an_unknown_loss_keeps_the_updates_order(train, subject):
    stock, patched = (train(patch, **KEPT_IN_ORDER[subject]) for patch in (None, ALL))
    assert_stocks_run(patched, stock)
    assert micro_batches(patched, *UPDATES) == micro_batches(stock, *UPDATES)
    assert prompts_computed(patched, *SCORES) < prompts_computed(stock, *SCORES)
    assert ("unsupported", subject) in patched[0]["fallbacks"] | patched[1]["fallbacks"]


OTHER_STEPS = {
    "shuffle": {"overrides": {"actor.shuffle": True}},
    "another release": {"meddle": verl_jobs.with_other_mini_batches},
}


@pytest.mark.parametrize("case", OTHER_STEPS)
def test_rows_stay_on_their_ranks_where_the_workers_pick_the_steps(train, case):
    assert_stocks_run(*(train(patch, **OTHER_STEPS[case]) for patch in (ALL, None)))


def test_keep_groups_shuffles_whole_groups(train):
    run = train(f"keep_groups {ALL}", overrides={"actor.shuffle": True, "actor.ppo_epochs": 2})
    assert prompts_computed(run, *range(2, 6)) == 2 * verl_jobs.PROMPTS
    assert micro_batches(run, 2, 3) != micro_batches(run, 4, 5)


def test_the_losses(ranks):
    known = [(mode, "token-mean", None) for mode in verl_loss._BY_ROW]
    known += [("vanilla", total, None) for total in verl_loss._SUMS] + [("vanilla", "seq-mean-token-sum-norm", 8)]
    assert ranks.run(verl_jobs.refusals_of_losses, known, True)[0] == [None] * len(known)
    others = [(mode, "token-mean", None) for mode in ("geo_mean", "kl_cov")]
    assert ranks.run(verl_jobs.refusals_of_losses, others, True)[0] == [("unsupported", "loss_mode")] * 2
    others += [("vanilla", "seq-mean-token-sum-norm", None)]
    assert ranks.run(verl_jobs.refusals_of_losses, others, False)[0] == [("replaced", "the loss of a step")] * 3


def test_the_tokens_saved_at_full_size(checkpoint, tmp_path):
    one = Ranks(1, tmp_path)
    try:
        regrouped, kept = (one.run(verl_jobs.tokens_saved, checkpoint, p)[0] for p in (ALL, f"keep_groups {ALL}"))
    finally:
        one.stop()
    print(regrouped, kept)
    assert min(regrouped["log-probs"][0], kept["log-probs"][0], kept["update"][0]) > 0.55 > regrouped["update"][0]
    assert "keep_groups=True" in regrouped["advice"]
