"""The context of a call ends with that call, and belongs to its thread."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import family_models
import pytest
import torch

import accel
from accel import _context
from accel._context import current, entered, note_on, with_note
from shared_batches import GROUP, batch_of


def test_the_innermost_part_of_each_class_is_current_in_its_own_thread():
    with entered("outer"), entered(1):
        with entered("inner"), ThreadPoolExecutor() as pool:
            assert (current(str), current(int), pool.submit(current, str).result()) == ("inner", 1, None)
        assert current(str) == "outer"
    assert current(str) is None


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_a_call_that_raises_leaves_nothing_behind(call):
    model, batch, inside = family_models.build("qwen3_vl"), batch_of(GROUP), []

    def fail(*_):
        inside.append(_context._thread.parts)
        raise KeyboardInterrupt

    model.get_input_embeddings().register_forward_hook(fail)
    accel.patch_all(compact=True)
    with pytest.raises(KeyboardInterrupt):
        getattr(model, call)(**batch)
    assert (bool(inside[0]), _context._thread.parts) == (True, {})


def test_a_task_that_starts_during_a_call_keeps_nothing_of_it():
    with entered("call"):
        task = contextvars.copy_context()
    assert task.run(current, str) is None


def test_a_note_is_on_an_alias_alone():
    tensor = torch.ones(2)
    noted = with_note(with_note(tensor, "first", 1), "second", 2)
    assert (note_on(noted, "first"), note_on(noted, "second"), note_on(tensor, "first")) == (1, 2, None)
    assert noted.data_ptr() == tensor.data_ptr()
