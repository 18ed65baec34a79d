"""Captures and replays beside other threads."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import family_models
import pytest
import torch

from accel import _graph
from accel.patches.transformers.generate import replays
from generation import (
    REPLAYED,
    assert_same,
    decoding,
    generate,
    text_batch,
    with_lora,
)
from helpers import fallbacks

pytestmark = pytest.mark.rig("cuda")


@pytest.fixture
def model():
    return family_models.build("qwen3_vl").cuda()


def test_no_capture_begins_while_a_call_waits_for_the_device(patch_with_graphs, model, monkeypatch):
    """A call ends with such a wait, and the driver would break off the capture."""
    calls = []
    monkeypatch.setattr(replays, "synchronize", lambda device: calls.append(_graph._users[device]))
    patch_with_graphs()
    generate(model, text_batch("cuda"))
    assert calls == [1]


@contextlib.contextmanager
def beside(work):
    """Runs `work(stop)` in another thread."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, stop)
        try:
            yield
        finally:
            stop.set()
        future.result()


@pytest.mark.parametrize(("lora_dropout", "as_before_2_13"), [(0, False), (0, True), (0.3, False)])
def test_another_threads_random_numbers_never_repeat(
    patch_with_graphs, model, monkeypatch, lora_dropout, as_before_2_13
):
    if as_before_2_13:
        monkeypatch.setattr(_graph, "_CAPTURE_TAKES_THE_GENERATOR", True)
    model, batch, drawn = with_lora(model, lora_dropout=lora_dropout).train(), text_batch("cuda"), []

    def draw(stop):
        while not stop.is_set():
            drawn.append(tuple(torch.rand(4, device="cuda").tolist()))
            time.sleep(0.005)

    patch_with_graphs()
    with beside(draw), decoding() as totals:
        model.generate(**batch, max_new_tokens=16, do_sample=False)
    assert len(set(drawn)) == len(drawn) > 1
    assert totals.captures == (not _graph._CAPTURE_TAKES_THE_GENERATOR)
    assert not (lora_dropout and totals.replayed_steps)


@pytest.mark.parametrize("lora_dropout", [0, 0.3])
def test_a_waiting_thread_counts_only_if_the_generator_would_be_rewound(like_stock, model, lora_dropout):
    model = with_lora(model, lora_dropout=lora_dropout).train()
    with beside(lambda stop: stop.wait()):
        assert like_stock(model).replayed_steps == (0 if lora_dropout else REPLAYED)


def test_two_threads_on_one_model(patch_with_graphs):
    """The second begins while the first is replaying, and they take turns from there on."""
    model, batch = family_models.build("qwen3").cuda(), text_batch("cuda")
    batches = [batch, {"input_ids": batch["input_ids"][:1, 3:]}]
    stocks = [generate(model, batch, 20) for batch in batches]
    patch_with_graphs()
    outputs, meeting = {}, threading.Barrier(2, timeout=60)

    def second():
        def meet(ids, scores):
            if ids.shape[1] < 15 + 8:
                meeting.wait()
            return scores

        outputs[1] = generate(model, batches[1], 20, logits_processor=[meet])

    def meet(ids, scores):
        if ids.shape[1] == 18 + 6:
            thread.start()
        if 18 + 6 <= ids.shape[1] < 18 + 14:
            meeting.wait()
        return scores

    thread = threading.Thread(target=second)
    with decoding() as totals:
        outputs[0] = generate(model, batches[0], 20, logits_processor=[meet])
        thread.join()
    for index, stock in enumerate(stocks):
        assert_same(outputs[index], stock)
    assert totals.replayed_steps >= 16
    assert fallbacks("decode_graph") == {("unsupported", "another call")}
