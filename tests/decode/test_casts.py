"""fp32 weights under autocast are cast once for a call, and no step reads a copy that is stale or gone."""

import gc
import threading
import weakref

import family_models
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    LogitsProcessor,
    PreTrainedTokenizerFast,
    StoppingCriteria,
    TemperatureLogitsWarper,
    TextStreamer,
)

import accel
from accel._report._record import record
from accel._support import _memory as memory
from accel.patches.transformers.generate.guards import decoder_of
from generation import REPLAYED, TOKENS, decoding, generate, text_batch, with_lora
from helpers import assert_close, fallbacks, on_demand, slow_in_triton

BF16 = torch.bfloat16


class Casts(TorchDispatchMode):
    """Keeps a weak reference to each cast of one of the weights."""

    def __init__(self, *weights):
        super().__init__()
        self.weights, self.made = weights, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and any(args[0] is weight for weight in self.weights):
            self.made.append(weakref.ref(result.untyped_storage()))
        return result


def frozen(model_type="qwen3", device="cpu"):
    """Autocast keeps the casts of trained weights by itself, so stock would not see a write to those either."""
    return family_models.build(model_type).to(device).requires_grad_(False)


def a_weight(model):
    return model.get_decoder().layers[1].mlp.down_proj.weight


def run(model, tokens=4, **options):
    with torch.autocast(model.device.type, BF16):
        return generate(model, text_batch(model.device), tokens, **options)


def casts_in_steps(model, **options):
    with Casts(a_weight(model)) as seen:
        run(model, **options)
    return len(seen.made) - 1  # the prefill's


def assert_equal(output, expected):
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(output.logits, expected.logits, 0)


@slow_in_triton
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_omni_moe", on_demand("qwen2"), on_demand("qwen3_5")])
def test_each_weight_is_cast_once_after_the_prefill(target, model_type):
    model, options = frozen(model_type, target.device), {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
    options |= {"min_new_tokens": 2, "bad_words_ids": [[5, 6]], "no_repeat_ngram_size": 3, "max_time": 1e6}
    accel.patch_all(skip="decode_casts", strict=True)
    expected = run(model, **options)
    accel.patch_all(strict=True)
    layers = [each for each in (*decoder_of(model).modules(), model.lm_head) if type(each) is torch.nn.Linear]
    with Casts(*(layer.weight for layer in layers)) as seen:
        output = run(model, **options)
    assert not fallbacks("decode_casts")
    assert len(seen.made) == 2 * len(layers)
    if target.is_interpreted:
        gc.collect()  # the interpreter keeps a kernel's arguments in cycles
    assert not any(each() for each in seen.made)
    assert_equal(output, expected)


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_with_adapters(dropout):
    model = with_lora(frozen(), lora_dropout=dropout).train()
    accel.patch_all(strict=True)
    assert casts_in_steps(model) == 1


def test_as_accelerate_prepares_a_model():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # which a trainer may have left
    model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(family_models.build("qwen3_vl"))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accel.patch_all(strict=True)
    with Casts(a_weight(model)) as seen:
        generate(model, text_batch(), 4)
    assert len(seen.made) == 2, fallbacks()


def test_with_transformers_own_streamer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    model, streamer = frozen(), TextStreamer(PreTrainedTokenizerFast(tokenizer_object=words))
    accel.patch_all(strict=True)
    with torch.autocast("cpu", BF16), Casts(a_weight(model)) as seen:
        generate(model, {"input_ids": torch.arange(5)[None]}, 4, streamer=streamer)
    assert len(seen.made) == 2, fallbacks()


@pytest.mark.on_demand
@pytest.mark.parametrize("compact", [False, True])
def test_in_trls_rollouts(tmp_path, compact):
    pytest.importorskip("trl")
    from groups.trl_jobs import new_trainer

    from documented_runs import save_checkpoint

    accel.patch_all(compact=compact, strict=True)
    new_trainer(save_checkpoint(tmp_path), bf16=True, max_steps=1).train()
    assert not fallbacks("decode_casts")
    assert ("decode_casts", "") in record.runs


@pytest.mark.on_demand
def test_a_wrapper_beneath_trls():
    utils, model = pytest.importorskip("trl.trainer.utils"), frozen()
    accel.patch_all(strict=True)
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    utils.add_fused_lm_head(model)
    assert casts_in_steps(model) == 3
    assert fallbacks("decode_casts") == {("hooked", "Qwen3ForCausalLM")}


def test_the_next_call_sees_an_update():
    model = frozen()
    accel.patch_all(strict=True)
    run(model)
    a_weight(model).data.mul_(3)
    output = run(model)
    accel.patch_all(skip="decode_casts", strict=True)
    assert_equal(output, run(model))


def by_a_processor(model, write, monkeypatch):
    class Writer(LogitsProcessor):
        def __call__(self, ids, scores):
            return write() or scores

    return {"logits_processor": [Writer()]}


def by_a_replaced_processor(model, write, monkeypatch):
    monkeypatch.setattr(TemperatureLogitsWarper, "__call__", lambda self, ids, scores: write() or scores)
    return {"do_sample": True, "temperature": 0.5}


def by_a_constraint(model, write, monkeypatch):
    return {"prefix_allowed_tokens_fn": lambda row, ids: write() or list(range(200))}


def by_a_criterion(model, write, monkeypatch):
    class Writer(StoppingCriteria):
        def __call__(self, ids, scores):
            return write() or torch.zeros(len(ids), dtype=torch.bool)

    return {"stopping_criteria": [Writer()]}


def by_a_streamer(model, write, monkeypatch):
    streamer = TextStreamer(None)
    streamer.put, streamer.end = lambda tokens: write(), lambda: None
    return {"streamer": streamer}


def by_a_method(model, write, monkeypatch):
    update = model._update_model_kwargs_for_generation
    model._update_model_kwargs_for_generation = lambda *args, **kwargs: write() or update(*args, **kwargs)


def by_a_wrapper(model, write, monkeypatch):
    forward = model.model.forward
    model.model.forward = lambda *args, **kwargs: write() or forward(*args, **kwargs)


def by_a_hook_on(path):
    def set_up(model, write, monkeypatch):
        model.get_submodule(path).register_forward_pre_hook(lambda *_: write())

    set_up.__name__ = f"by a hook on {path or 'the model'}"
    return set_up


@pytest.mark.parametrize(
    ("set_up", "cause"),
    [
        *[(each, "hooked") for each in (by_a_processor, by_a_replaced_processor, by_a_constraint, by_a_criterion)],
        *[(by_a_hook_on(path), "hooked") for path in ("", "lm_head", "model.language_model.layers.0.mlp")],
        (by_a_streamer, "hooked"),
        (by_a_method, "replaced"),
        (by_a_wrapper, "hooked"),
    ],
)
def test_a_write_in_the_middle_of_a_call(monkeypatch, set_up, cause):
    def written(**skip):
        def write():
            a_weight(model).data.mul_(1.2)

        model = frozen("qwen3_vl")
        accel.patch_all(**skip)
        return run(model, **set_up(model, write, monkeypatch) or {})

    expected = written(skip="decode_casts")
    assert_equal(written(), expected)
    assert [each for each, _ in fallbacks("decode_casts")] == [cause]


def test_another_thread_may_write():
    stop = threading.Event()
    thread = threading.Thread(target=lambda: stop.wait())
    accel.patch_all(strict=True)
    thread.start()
    try:
        assert casts_in_steps(frozen()) == 3
    finally:
        stop.set()
        thread.join()
    assert fallbacks("decode_casts") == {("unsupported", "another thread")}


def test_nothing_is_said_where_there_is_nothing_to_cast():
    accel.patch_all(strict=True)
    run(frozen().bfloat16(), logits_processor=[lambda ids, scores: scores])
    generate(frozen(), text_batch(), 3, logits_processor=[lambda ids, scores: scores])
    assert not fallbacks("decode_casts")


def test_the_longest_cache_comes_first():
    accel.patch_all(strict=True)
    assert casts_in_steps(frozen(), tokens=1 << 40, eos_token_id=list(range(200)), min_new_tokens=3) > 1
    assert fallbacks("decode_casts") == {("failed", "the device")}


def test_running_out_of_memory_frees_the_copies():
    class Failing(Casts):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if len(self.made) == 3 and args[0] is model.lm_head.weight and errors:
                raise errors.pop()
            return super().__torch_dispatch__(func, types, args, kwargs)

    model, errors = frozen(), [torch.OutOfMemoryError]
    accel.patch_all(skip="decode_casts", strict=True)
    expected = run(model)
    accel.patch_all(strict=True)
    with Failing(a_weight(model), model.lm_head.weight):
        assert_equal(run(model), expected)
    assert fallbacks("decode_casts") == {("failed", "the device")}


def test_the_copies_go_after_an_error():
    class Interrupted(Casts):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if len(self.made) == 2 and func is torch.ops.aten.argmax.default:
                assert self.made[1]()
                raise KeyboardInterrupt
            return super().__torch_dispatch__(func, types, args, kwargs)

    model = frozen()
    accel.patch_all(strict=True)
    gc.disable()
    try:
        with Interrupted(a_weight(model)) as seen, pytest.raises(KeyboardInterrupt) as error:
            run(model)
        assert error.traceback
        assert seen.made[1]() is None
    finally:
        gc.enable()


def test_free_memory(target):
    assert 0 < memory.free_memory(torch.device(target.device)) < 1 << 45


@pytest.mark.parametrize(("limit", "is_binding"), [("1000", True), ("max", False)])
def test_a_containers_limit(tmp_path, monkeypatch, limit, is_binding):
    for name, text in {"limit": limit, "used": "900", "memory.stat": "anon 5\ninactive_file 20\nactive_file 3"}.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_GROUPS", {tmp_path: ("limit", "used")})
    assert (memory.free_memory(torch.device("cpu")) == 123) == is_binding


@pytest.mark.rig("cuda")
def test_a_graph_holds_no_cast_of_a_weight(driver):
    def captured(*skip):
        accel.patch_all(skip=["cuda", *skip], strict=True)
        with decoding() as totals, driver.counting("captured launches") as counts:
            output = run(model, TOKENS, min_new_tokens=TOKENS)
        assert totals.replayed_steps == REPLAYED, fallbacks()
        return output, counts["captured launches"]

    model = frozen("qwen3_vl", "cuda")
    output, _ = captured()
    (expected, with_casts), (_, without) = captured("decode_casts"), captured()
    assert_equal(output, expected)
    assert with_casts - without == 7 * len(model.get_decoder().layers)
