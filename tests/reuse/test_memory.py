"""The budget, and the ways in which entries give their memory back."""

import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import family_models
import pytest
import torch
from reusing import ask, chat, features, like_stock, prompts, reusing

import accel
from accel import _store
from helpers import assert_close, fallbacks, slow_in_triton

STORY = list(range(20, 60))
GIB = 1 << 30


def held():
    totals = accel.status().reuse
    return totals.host_bytes + totals.device_bytes


def patched(model_type="qwen3_vl", device="cpu"):
    accel.patch_all(reuse=True)
    return family_models.build(model_type).to(device)


def test_what_is_held_is_counted_and_can_be_cleared():
    model = patched("qwen3")
    ask(model, STORY, tokens=3)
    config = model.config
    assert held() == (len(STORY) + 2) * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert "Reuse" in str(accel.status())
    accel.reuse.clear()
    with reusing() as grown:
        assert held() == 0
        ask(model, STORY)
    assert grown.token_hits == 0


def test_the_least_recently_used_goes_first():
    model = patched("qwen3")
    ask(model, [1, *STORY], tokens=1)
    accel.reuse.set_budget(host_gib=2.5 * held() / GIB)
    hits = []
    for first in (2, 1, 3, 1, 2):
        with reusing() as grown:
            ask(model, [first, *STORY], tokens=1)
        hits.append(grown.token_hits)
        assert held() <= _store.budget["host"]
    assert hits == [0, len(STORY), 0, len(STORY), 0]


def test_a_chat_that_outgrows_the_budget_keeps_its_beginning():
    model = patched("qwen3")
    ask(model, STORY, tokens=1)
    accel.reuse.set_budget(host_gib=1.5 * held() / GIB)
    totals = like_stock(lambda: chat(model, STORY, STORY, STORY))
    assert totals.token_hits == len(STORY) + 3 + 1.5 * len(STORY)


def test_a_budget_of_nothing():
    model = patched()
    ask(model, ["cat", 1])
    accel.reuse.set_budget(host_gib=0)
    assert held() == 0
    assert like_stock(lambda: chat(model, ["cat", 1], [2])).token_hits == 0
    assert fallbacks("reuse") == {("switched off", "the budget")}


@pytest.mark.parametrize("value", [-1, "much", float("nan"), float("inf"), [1]])
def test_a_bad_budget(value):
    with pytest.raises(ValueError, match="device_gib"):
        accel.reuse.set_budget(host_gib=1, device_gib=value)
    assert _store.budget["host"] == 4 * GIB


def test_the_budget_from_the_environment(monkeypatch):
    monkeypatch.setenv("ACCEL_REUSE_DEVICE_GIB", "0.5")
    accel.patch_all(reuse=True)
    assert _store.budget == {"host": 4 * GIB, "device": GIB // 2}
    monkeypatch.setenv("ACCEL_REUSE_HOST_GIB", "2GB")
    with pytest.raises(ValueError, match="ACCEL_REUSE_HOST_GIB"):
        accel.patch_all(reuse=True)


def test_entries_die_with_their_model_and_do_not_keep_it_alive():
    model = patched()
    chat(model, [*STORY, "cat", 1], [2])
    weight = weakref.ref(model.get_decoder().norm.weight)
    assert held()
    del model
    gc.collect()
    assert (weight(), held()) == (None, 0)


def test_entries_of_earlier_weights_are_dropped():
    model = patched("qwen3")
    ask(model, STORY)
    size = held()
    model.get_decoder().norm.weight.data += 1
    ask(model, STORY)
    assert held() == size


@pytest.mark.parametrize("call", ["forward", "encoder", "generate", "beams"])
def test_entries_make_room_for_a_call(call, monkeypatch):
    model = patched()
    other = _store.Store()
    other.put("ballast", [torch.empty(1 << 20)])
    # A machine that has only the entries' memory to give.
    monkeypatch.setattr(_store, "free_memory", lambda device: (5 << 20) - held())
    calls = {
        "forward": lambda: model(**prompts(model, [STORY])),
        "encoder": lambda: features(model, "cat"),
        "generate": lambda: ask(model, STORY),
        "beams": lambda: ask(model, STORY, num_beams=2),
    }
    with torch.no_grad():
        calls[call]()
    assert other.get("ballast") is None


@pytest.mark.parametrize("where", ["Store.put", "tokens._lines", "prefill.Prefill._gathered", "call.read_answers"])
def test_running_out_of_memory_for_its_own_work_is_no_error(where, monkeypatch):
    def run_out(*args):
        raise torch.OutOfMemoryError

    model = family_models.build("qwen3_vl")
    monkeypatch.setattr(f"accel.{'_store' if 'Store' in where else 'patches.transformers.reuse'}.{where}", run_out)
    like_stock(lambda: chat(model, [1, "cat", 2], [3]))
    assert fallbacks("reuse") == {("failed", "the device")}


def test_an_answer_of_many_steps():
    model = family_models.build("qwen3")
    assert like_stock(lambda: chat(model, [1, 2], [3], tokens=66)).token_hits == 2 + 65


def test_an_eviction_ends_though_an_interruption_has_left_the_count_too_high():
    store = _store.Store()
    store._held[_store.HOST] = 1
    accel.reuse.set_budget(host_gib=0)
    accel.reuse.clear()
    assert held() == 0


@slow_in_triton
@pytest.mark.cuda_ci
def test_training_leaves_nothing_on_the_device(target):
    if target.device == "cpu":
        pytest.skip("the host has one budget")
    model = patched(device=target.device)
    model.model.visual.requires_grad_(False)
    ask(model, [1, "cat", 2], tokens=1)
    assert accel.status().reuse.device_bytes
    with reusing() as grown:
        model(**prompts(model, [["dog", "cat", 2]]))
        model(**prompts(model, [["dog", 2]]))
    assert (grown.images_encoded, grown.encoder_hits) == (1, 2)
    assert accel.status().reuse.device_bytes == 0


def test_threads_that_share_a_model_and_clear_its_entries():
    model = family_models.build("qwen3")
    chats = [[STORY, [first], [3]] for first in range(4)]
    stock = [chat(model, *turns) for turns in chats]
    accel.patch_all(reuse=True)
    accel.reuse.set_budget(host_gib=1e-4)

    def talk(turns):
        results = chat(model, *turns)
        accel.reuse.clear()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, expected in zip(pool.map(talk, chats * 2), stock * 2, strict=True):
            assert [answer for answer, _ in results] == [answer for answer, _ in expected]
            assert_close([logits for _, logits in results], [logits for _, logits in expected], 1e-4)
    assert accel.status().reuse.token_hits


def _use(store):
    assert store.get("parent's") is None
    assert store.put("own", [torch.empty(4)])


def test_a_forked_worker_starts_anew_while_another_thread_has_the_lock():
    store, has_it, is_done = _store.Store(), threading.Event(), threading.Event()
    store.put("parent's", [torch.empty(4)])

    def hold():
        with _store._lock:
            has_it.set()
            is_done.wait()

    threading.Thread(target=hold).start()
    has_it.wait()
    worker = multiprocessing.get_context("fork").Process(target=_use, args=(store,), daemon=True)
    worker.start()
    is_done.set()
    worker.join(60)
    assert worker.exitcode == 0
    assert store.get("parent's")
