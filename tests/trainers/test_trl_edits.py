"""The TRL patches on edited copies of its source. Only a change in what they rely on turns them off."""

import importlib

import pytest
from trainers.edits import assert_told_once, edited, misfits, warnings
from trainers.test_trl import rows, step, utils, with_fused_head  # noqa: F401

import accel
from accel._models import tiny_model
from accel.patches.trainers.releases import TRL
from helpers import assert_close, fallbacks, on_demand

UTILS, KERNELS = "trl.trainer.utils", "trl.kernels.chunked_logprob"
MASK, PICK = "mask = labels != -100", "compact = _use_triton(hidden_states.device)"


@pytest.fixture
def compare(utils, rows):  # noqa: F811
    """Requires the edited code's own results. Gives the rows that accel scored, the warnings, and the misfits."""
    pytest.importorskip("trl", minversion=TRL.partition("==")[2])

    def run(module, old, new, first_label=15, **options):
        with edited(importlib.import_module(module), old, new), warnings() as messages:
            stock = step(with_fused_head(utils, temperature=0.7), first_label)
            accel.patch_all(only=list(options), **options)
            for _ in range(2):
                assert_close(step(with_fused_head(utils, temperature=0.7), first_label), stock, 1e-4)
            run.fallbacks = fallbacks()
            return sum(rows["accel"]), messages, misfits(TRL)

    return run


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (UTILS, MASK, f"{MASK}; self.scored_tokens = mask.sum().to(self.device)"),
        on_demand(UTILS, "backbone_outputs", "body_outputs"),
        on_demand(UTILS, "loss = -log_probs.sum()", "loss = -2 * log_probs.sum()"),
        on_demand(UTILS, "_CHUNKED_LOGPROB_CHUNK_SIZE,", "64,"),
        (KERNELS, "mean_logits = z_sum / vocab", "mean_logits = (1 / vocab) * z_sum"),
    ],
)
def test_an_edit_elsewhere_keeps_the_gain(compare, module, old, new):
    assert compare(module, old, new, fused_loss=True, compact=True) == (12, [], set())


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        (KERNELS, '"inv_t": 1 / temperature', '"inv_t": temperature'),
        on_demand(KERNELS, "mean_logits = z_sum / vocab", "mean_logits = z_sum"),
        on_demand(
            KERNELS, "return logprobs, entropy, log_sum_sq_probs,", "return logprobs, log_sum_sq_probs, entropy,"
        ),
        (KERNELS, "grad_hidden.to(hidden.dtype) if", "2 * grad_hidden.to(hidden.dtype) if"),
        on_demand(KERNELS, "vocab = weight.shape[0] if", "weight = 1.1 * weight; vocab = weight.shape[0] if"),
    ],
)
def test_a_change_of_meaning_is_left_to_trl(compare, module, old, new):
    scored, messages, unfit = compare(module, old, new, fused_loss=True)
    assert (scored, unfit) == (0, {"fused_loss"})
    assert_told_once(messages, TRL)


def test_no_rows_are_picked_if_that_changes_the_result(compare):
    edit = f"{PICK}; weight = 2 * weight if compact else weight"
    scored, messages, unfit = compare(UTILS, PICK, edit, fused_loss=True)
    assert (scored, unfit) == (2 * 34, {"fused_loss"})
    assert_told_once(messages, TRL)


def test_another_reader_of_the_globals_is_refused(compare):
    line = "_CHUNKED_LOGPROB_CHUNK_SIZE = "
    scored, messages, unfit = compare(UTILS, line, f"_is_fast = _use_triton; {line}", fused_loss=True)
    assert (scored, unfit) == (0, {"fused_loss"})
    assert_told_once(messages, TRL)


@pytest.mark.on_demand
@pytest.mark.parametrize(("passed", "scored"), [("", 12), (" 0.5,", 0)], ids=["at its default", "given"])
def test_a_new_argument_is_bound_by_name(utils, compare, monkeypatch, passed, scored):  # noqa: F811
    kernels, last = importlib.import_module(KERNELS), "vocab_size: int | None = None,"
    function = kernels.ChunkedLogProbFunction
    monkeypatch.setattr(function.forward, "__defaults__", (*function.forward.__defaults__, 0.0))
    backward = function.backward
    with edited(kernels, last, f"{last} smoothing=0.0,"), monkeypatch.context() as patch:
        patch.setattr(function, "backward", staticmethod(lambda *args: (*backward(*args), None)))
        argument = "score_ids,\n                    vocab_size,"
        assert compare(UTILS, argument, argument + passed, fused_loss=True) == (scored, [], set())
    assert compare.fallbacks == (set() if scored else {("unsupported", "the LM head")})


def test_compact_falls_back_if_other_positions_are_read(compare):
    """With the edit, a row's first labelled token is predicted from padding."""
    first_real = int(tiny_model.batch()["attention_mask"][1].argmax())
    read = "backbone_outputs.last_hidden_state[:, :-1]"
    _, messages, unfit = compare(UTILS, read, f"{read}.roll(2, 1)", first_real + 1, compact=True)
    assert unfit == {"compact"}
    assert ("unsupported", "a label") in compare.fallbacks
    assert_told_once(messages, TRL)
