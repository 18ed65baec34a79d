"""TRL's GRPO and RLOO: `compact` regroups a step's rows and gives stock's update. `keep_groups` changes the steps."""

import contextlib
import importlib
import inspect
import linecache
import textwrap

import pytest
import torch
from groups import trl_jobs
from groups.trl_jobs import new_trainer, run, train
from ranks.launcher import Ranks
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.patches.trainers.groups import trl_loss
from documented_runs import save_checkpoint
from helpers import assert_close, on_demand

slow = pytest.mark.on_demand


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("trl", minversion="1.16")
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def rows_by_step(found):
    return [sorted(row for micro_batch in step for row in micro_batch) for step in found["steps"]]


def assert_stocks_run(patched, stock):
    assert stock["norms"].all()
    assert rows_by_step(patched) == rows_by_step(stock)
    assert torch.equal(patched["random state"], stock["random state"])
    for name in ("update", "norms"):
        assert_close(patched[name], stock[name], 1e-3)


def assert_whole_groups(found):
    """A group's advantages add up to zero."""
    totals = [sum(row[-1] for row in micro_batch) for step in found["steps"] for micro_batch in step]
    assert totals == pytest.approx([0] * len(totals), abs=0.01)


REGROUPED = {
    "defaults": {},
    "a reference": {"beta": 0.1},
    "RLOO": {"kind": "RLOO"},
    "two iterations": {"num_iterations": 2, "max_steps": 3},
    "two batches in a step": {"steps_per_generation": 2, "gradient_accumulation_steps": 4},
    "grpo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
}


@pytest.mark.parametrize("case", [on_demand(case, unless=case == "defaults") for case in REGROUPED])
def test_each_micro_batch_is_a_group_and_the_update_is_stocks(folder, case):
    stock, patched = (run(folder, patch, **REGROUPED[case]) for patch in (None, "compact fused_loss"))
    assert_stocks_run(patched, stock)
    assert patched["steps"] != stock["steps"]
    assert_whole_groups(patched)
    status = patched["status"]
    assert (patched["fallbacks"], status.groups.tokens_lost) == (set(), 0)
    assert status.groups.tokens
    assert status.compact.patches_saved == 0.75


SEVERAL_STEPS = {
    "two steps to a batch": {"steps_per_generation": 4, "max_steps": 4},
    "and two iterations": {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 4},
    # An epoch has six micro-batches, so its second step is short and the next epoch's are shifted.
    "steps that straddle": {"steps_per_generation": 6, "gradient_accumulation_steps": 4, "prompts": 6, "max_steps": 4},
}


@slow
@pytest.mark.parametrize("case", SEVERAL_STEPS)
def test_no_row_changes_its_step(folder, case):
    stock, patched = (run(folder, patch, **SEVERAL_STEPS[case]) for patch in (None, "compact"))
    assert_stocks_run(patched, stock)
    assert patched["steps"] != stock["steps"]
    status = patched["status"]
    assert status.groups.lost_between_steps > 0 == status.groups.lost_within_steps
    assert "keep_groups=True" in status.advice
    assert str(status.groups) in " ".join(str(status).split())


@slow
def test_no_row_changes_its_step_after_an_interruption(folder):
    def interrupt_once(trainer):
        def fail(*args):
            if trainer._step == 1:
                raise KeyboardInterrupt

        with trainer.model.register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer._buffered_inputs = None

    stock, patched = (run(folder, patch, interrupt_once, max_steps=3) for patch in (None, "compact"))
    assert rows_by_step(patched) == rows_by_step(stock)


@slow
def test_keep_groups_gives_one_run_with_and_without_compact(folder):
    options = {"steps_per_generation": 4}
    stock, kept, both = (run(folder, patch, **options) for patch in (None, "keep_groups", "keep_groups compact"))
    assert_stocks_run(both, kept)
    assert rows_by_step(kept) != rows_by_step(stock)
    assert sorted(sum(rows_by_step(kept), [])) == sorted(sum(rows_by_step(stock), []))  # noqa: RUF017
    assert torch.equal(kept["random state"], stock["random state"])
    assert_whole_groups(both)
    assert both["status"].groups.tokens_lost == 0
    assert "keep_groups" not in both["status"].advice


@slow
def test_keep_groups_changes_nothing_where_a_batch_is_one_step(folder):
    assert run(folder, "keep_groups")["steps"] == run(folder)["steps"]


def own_loss(trainer):
    stock = trainer.compute_loss
    trainer.compute_loss = lambda *args, **options: stock(*args, **options).tanh()


KEPT_IN_ORDER = {
    ("unsupported", "loss_type"): {"loss_type": "bnpo"},
    ("unsupported", "top_entropy_quantile"): {"top_entropy_quantile": 0.5},
    ("unsupported", "entropy_coef"): {"entropy_coef": 0.1},
    ("replaced", "compute_loss"): {"meddle": own_loss},
}


@pytest.mark.parametrize("why", [on_demand(why, id=why[1], unless=why[1] == "loss_type") for why in KEPT_IN_ORDER])
def test_a_loss_of_the_micro_batch_keeps_trls_order(folder, why):
    stock, patched = (run(folder, patch, max_steps=1, **KEPT_IN_ORDER[why]) for patch in (None, "compact"))
    assert_stocks_run(patched, stock)
    assert patched["steps"] == stock["steps"]
    assert patched["fallbacks"] == {why}
    assert patched["status"].groups.lost_within_steps > 0


@slow
def test_a_routers_loss_keeps_trls_order(folder, tmp_path):
    moe = save_checkpoint(tmp_path, "qwen3_vl_moe")
    stock, patched = (run(moe, patch, max_steps=1, router_aux_loss_coef=0.1) for patch in (None, "compact"))
    assert patched["steps"] == stock["steps"]
    assert patched["fallbacks"] == {("unsupported", "router_aux_loss_coef")}
    assert_whole_groups(run(moe, "compact", max_steps=1, router_aux_loss_coef=0.0))


@slow
@pytest.mark.parametrize("cause", ["dropout", "hook"])
def test_a_model_that_shares_nothing_keeps_trls_order(folder, cause):
    def meddle(trainer):
        if cause == "hook":
            trainer.model.model.language_model.layers[0].register_forward_hook(lambda *_: None)
        else:
            trainer.model.idle = torch.nn.Dropout(0.1)

    stock, patched = (run(folder, patch, meddle, max_steps=1) for patch in (None, "compact"))
    assert patched["steps"] == stock["steps"]
    assert patched["fallbacks"]


@pytest.fixture(scope="module")
def idle_trainer(folder):
    trainer = new_trainer(folder, beta=0.1)
    trainer.current_gradient_accumulation_steps = 2
    trainer.model.train()
    return trainer


@pytest.mark.parametrize("loss_type", [*trl_loss._BY_ROW, "bnpo"])
def test_the_probe_tells_the_losses_apart_by_itself(idle_trainer, monkeypatch, loss_type):
    monkeypatch.setattr(idle_trainer, "loss_type", loss_type)
    monkeypatch.setattr(trl_loss, "_BY_ROW", (loss_type,))
    refusal = trl_loss.why_not_any_order(trl_loss.new_probe(), idle_trainer)
    assert (refusal and refusal.cause) == ("replaced" if loss_type == "bnpo" else None)
    assert not idle_trainer._metrics["train"]


@contextlib.contextmanager
def edited(name, old, new):
    """GRPOTrainer with one method as another release might have it."""
    module = importlib.import_module("trl.trainer.grpo_trainer")
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(module.GRPOTrainer, name))))
    assert old in source
    text = "class GRPOTrainer:\n" + textwrap.indent(source.replace(old, new, 1), "    ")
    file, made = f"edited-{hash(text)}.py", {}
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), vars(module), made)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module.GRPOTrainer, name, getattr(made["GRPOTrainer"], name))
        yield


@slow
def test_an_edit_elsewhere_changes_nothing(folder):
    harmless = "    mode = ", "    self.seen = True\n    mode = "
    with edited("_prepare_inputs", *harmless), edited("_compute_loss", *harmless):
        assert_whole_groups(run(folder, "compact", max_steps=1))


@slow
def test_a_new_statistic_of_the_micro_batch_is_noticed(folder):
    with edited("_compute_loss", 'inputs["advantages"]', 'inputs["advantages"] - inputs["advantages"].mean()'):
        stock, patched = (run(folder, patch, max_steps=1) for patch in (None, "compact"))
    assert patched["steps"] == stock["steps"]
    assert patched["fallbacks"] == {("replaced", "the loss of a step")}


def test_another_way_to_serve_the_micro_batches_is_refused(folder):
    backwards = "[self._step % self.args.steps_per_generation]", "[-self._step % self.args.steps_per_generation]"
    with edited("_prepare_inputs", *backwards):
        patches = accel.patch_all(compact=True, keep_groups=True).patches
    assert [patch.cause for patch in patches if patch.module == "trl.trainer.grpo_trainer"] == ["replaced"] * 2


@slow
def test_two_ranks(folder, tmp_path):
    ranks = Ranks(2, tmp_path)
    try:
        stock, patched = (ranks.run(trl_jobs.on_a_rank, folder, patch=patch) for patch in (None, "compact"))
    finally:
        ranks.stop()
    assert torch.equal(patched[0]["update"], patched[1]["update"])
    for ours, theirs in zip(patched, stock, strict=True):
        assert_stocks_run(ours, theirs)
        assert_whole_groups(ours)


@slow
def test_two_ranks_keep_their_order_if_only_some_rows_have_images(folder, tmp_path):
    pytest.importorskip("trl", "1.21")  # earlier ones fail on such a batch, without accel too
    mixed = {"shuffle_dataset": False, "prompts": 4, "max_steps": 1}
    mixed |= {"without_images": (0, 2), "ddp_find_unused_parameters": True}
    ranks = Ranks(2, tmp_path)
    try:
        with_text = ranks.run(trl_jobs.on_a_rank, folder, patch="compact", **mixed)
    finally:
        ranks.stop()
    assert any(("unsupported", "some sequences") in found["fallbacks"] for found in with_text)


def backward_flops(folder, compact, shuffles=True):
    """Of a step with 4 groups of 8, at 4 rows a micro-batch. Without the shuffle, TRL's sort is undone too."""
    module, flops = importlib.import_module("trl.trainer.grpo_trainer"), []
    accel.unpatch_all()
    if compact:
        accel.patch_all(compact=True, skip="cpu")  # the counter does not see into kernels
    with pytest.MonkeyPatch.context() as patch:
        if not shuffles:
            for name in ("shuffle_sequence_dict", "permute_sequence_dict"):
                patch.setattr(module, name, lambda batch, *_: batch, raising=False)
            patch.setattr("accel.patches.trainers.groups.trl.has_only_fallen_back", lambda: True)
        sizes = {"num_generations": 8, "gradient_accumulation_steps": 8, "max_completion_length": 16, "max_steps": 1}
        trainer = new_trainer(folder, question="What is in this picture? " * 5, **sizes)
        backward = trainer.accelerator.backward

        def counted(*args, **options):
            with FlopCounterMode(display=False) as counter:
                backward(*args, **options)
            flops.append(counter.get_total_flops())

        trainer.accelerator.backward = counted
        train(trainer)
    return sum(flops)


@slow
def test_the_backward_needs_no_more_than_for_groups_kept_together(folder):
    stock, ours, together = (backward_flops(folder, *each) for each in [(False,), (True,), (True, False)])
    print(f"of stock's FLOPs: {ours / stock:.1%}, and {together / stock:.1%} for groups kept together")
    assert ours <= 1.1 * together < 0.6 * stock
