"""After any change that bears on a result, neither features nor keys and values from before it are used."""

import contextlib
import threading

import family_models
import pytest
import torch
from reusing import ask, like_stock, prompts, reusing
from torch import nn

import accel
from accel.patches.transformers.reuse.call import Reusing
from accel.patches.transformers.reuse.prefill import Prefill
from generation import generate
from helpers import assert_close, causes, fallbacks

PROMPT = [*range(20, 30), "cat", 1, 2]


def parts_of(model):
    return {"tower": model.model.visual, "text": model.get_decoder()}


def a_linear(part):
    return next(each for each in part.modules() if isinstance(each, nn.Linear))


def flip_a_sign(part):
    a_linear(part).weight.data[-1, -1] *= -1


def swap_rows(part):
    weight = a_linear(part).weight.data
    weight[[0, -1]] = weight[[-1, 0]]


def swap_layers(part):
    layers = getattr(part, "blocks", None) or part.layers
    layers[0], layers[1] = layers[1], layers[0]
    for index, layer in enumerate(layers):
        getattr(layer, "self_attn", layer).layer_idx = index


def replace_a_weight(part):
    a_linear(part).weight = nn.Parameter(2 * a_linear(part).weight)


def change_a_buffer(part):
    next(part.buffers()).mul_(3)


def change_a_scale(part):
    next(each for each in part.modules() if hasattr(each, "scaling")).scaling *= 9


def change_an_epsilon(part):
    for module in part.modules():
        vars(module).update(dict.fromkeys(vars(module).keys() & {"eps", "variance_epsilon"}, 0.1))


def change_the_attention(part):
    part.config._attn_implementation = "eager"


def change_an_activation(part):
    next(each for each in part.modules() if hasattr(each, "act_fn")).act_fn = nn.ReLU()


def add_a_hook(part):
    a_linear(part).register_forward_hook(lambda module, args, output: output * 2)


def wrap_a_forward(part):
    layer = a_linear(part)
    layer.forward = lambda x: nn.Linear.forward(layer, x) * 2


CHANGES = [flip_a_sign, swap_rows, swap_layers, replace_a_weight, change_a_buffer, change_a_scale, change_an_epsilon]
CHANGES += [change_the_attention, change_an_activation, add_a_hook, wrap_a_forward]


def hits_around(make, change):
    """Of the tower and of the text model: in a call that repeats the first, and in one after the change."""
    hits = []

    def program():
        model = make()
        results = [ask(model, PROMPT, tokens=1)]
        for action in (lambda _: None, change):
            with action(model) or contextlib.nullcontext(), reusing() as grown:
                results.append(ask(model, PROMPT, tokens=1))
            hits.append((grown.encoder_hits, grown.token_hits))
        return results

    like_stock(program, tolerance=getattr(change, "tolerance", 1e-4))
    assert hits[2] == (1, 17)
    return hits[3]


def qwen3_vl():
    return family_models.build("qwen3_vl")


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("part", ["tower", "text"])
def test_a_change_to_the_model(part, change):
    encoder_hits, token_hits = hits_around(qwen3_vl, lambda model: change(parts_of(model)[part]))
    assert encoder_hits == (part == "text")
    # The text before the image, and the image too if its features happen to keep their bits.
    assert token_hits in ((11, 17) if part == "tower" else (0,))


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_vl"])
def test_a_change_to_one_tokens_embedding(model_type):
    def program():
        model = family_models.build(model_type)
        first = ask(model, PROMPT[:10])
        model.get_input_embeddings().weight.data[PROMPT[6]] *= -1
        return first, ask(model, PROMPT[:10])

    assert like_stock(program).token_hits == (6 if model_type == "qwen3_vl" else 0)


def test_another_dtype():
    def narrow(model):
        model.bfloat16()

    narrow.tolerance = 0.05
    assert hits_around(qwen3_vl, narrow) == (0, 0)


def test_autocast():
    def autocast(model):
        return torch.autocast("cpu", torch.bfloat16)

    autocast.tolerance = 0.05
    assert hits_around(qwen3_vl, autocast) == (0, 0)


def test_a_replaced_function(monkeypatch):
    def replace(model):
        context = monkeypatch.context()
        stack = contextlib.ExitStack()
        stack.enter_context(context).setattr(nn.functional, "linear", lambda x, w, b=None: 2 * x @ w.T)
        return stack

    assert hits_around(qwen3_vl, replace) == (0, 0)
    assert "replaced" in causes("reuse")


@pytest.mark.parametrize("where", ["PyTorch", "the registry"])
def test_a_replaced_attention_function(where, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sdpa, interface = nn.functional.scaled_dot_product_attention, ALL_ATTENTION_FUNCTIONS["sdpa"]

    @contextlib.contextmanager
    def replace(model):
        with monkeypatch.context() as patch:
            if where == "PyTorch":
                patch.setattr(nn.functional, "scaled_dot_product_attention", lambda *a, **k: 2 * sdpa(*a, **k))
            else:
                doubled = lambda *a, **k: (2 * interface(*a, **k)[0], None)  # noqa: E731
                patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", doubled)
            yield

    assert hits_around(qwen3_vl, replace) == (0, 0)


def adapted(**options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["qkv", "v_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(qwen3_vl(), config)
    model.add_adapter("other", config)
    return model.eval()


def scale_the_adapters(model):
    for layer in model.modules():
        if hasattr(layer, "scale_layer"):
            layer.scale_layer(2)


def step_an_optimiser(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    for parameter in trained:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(trained, 0.01, fused=True).step()


SWITCHES = {
    "disabled": lambda model: model.disable_adapter(),
    "another": lambda model: model.set_adapter("other"),
    "merged": lambda model: model.merge_adapter(),
    "scaled": scale_the_adapters,
    "trained": step_an_optimiser,
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_adapters(switch):
    assert hits_around(adapted, SWITCHES[switch]) == (0, 0)


def test_adapters_that_take_turns_each_have_their_entries():
    model = adapted()

    def program():
        return [model.set_adapter(name) or ask(model, PROMPT) for name in ("default", "other") * 2]

    totals = like_stock(program)
    assert (totals.encoder_hits, totals.token_hits) == (2, 2 * 17)


def test_dropout_draws_as_in_stock():
    assert hits_around(lambda: adapted(lora_dropout=0.5), lambda model: model.train() and None) == (0, 0)
    assert ("unsupported", "dropout") in fallbacks("reuse")


@pytest.mark.parametrize("token", [0, 2, 8], ids=["prefill", "eager step", "replayed step"])
def test_another_thread_switches_adapters_for_a_moment(token, monkeypatch):
    """That spoils the call in progress, in stock too. It must not spoil a later one."""
    model, calls = adapted(), []
    story = PROMPT[:10]
    expected = generate(model, prompts(model, [story]), 12).sequences[0].tolist()
    stock = ask(model, [*expected, 1])
    accel.patch_all(reuse=True, strict=True)
    switch = model.disable_adapter()

    def meanwhile(action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    def begin():
        switch.__enter__()
        model(input_ids=torch.tensor([[1, 2]])) if token == 0 else None

    def at_the_prefill(prefill, inputs, run=Prefill.run):
        keep = prefill.keep
        meanwhile(begin)
        prefill.keep = lambda *args: (meanwhile(lambda: switch.__exit__(None, None, None)), keep(*args))
        return run(prefill, inputs)

    def at_a_step(reusing, *args, note=Reusing.note_step, **options):
        calls.append(None)
        meanwhile({token: begin, token + 1: lambda: switch.__exit__(None, None, None)}.get(len(calls), list))
        note(reusing, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(threading, "active_count", lambda: 2)
        patch.setattr(*((Reusing, "note_step", at_a_step) if token else (Prefill, "run", at_the_prefill)))
        generate(model, prompts(model, [story]), 12)
    with reusing() as grown:
        assert_close(ask(model, [*expected, 1])[1], stock[1], 1e-4)
    assert grown.token_hits == (len(story) if token else 0)


def test_an_attribute_that_contains_itself():
    model = qwen3_vl()
    model.get_decoder().notes = notes = {}
    notes["all"] = notes
    assert like_stock(lambda: [ask(model, PROMPT) for _ in range(2)]).token_hits == 0
    assert fallbacks("reuse") == {("unsupported", "an attribute")}


class Knob:
    factor = 1

    def __call__(self, x):
        return x * self.factor


def test_an_object_whose_changes_would_not_show():
    def program():
        model = qwen3_vl()
        knob = model.model.visual.blocks[0].mlp.act_fn.act = Knob()
        first = ask(model, PROMPT)
        knob.factor = 3
        return first, ask(model, PROMPT)

    assert like_stock(program).encoder_hits == 0
    assert fallbacks("reuse") == {("unsupported", "Knob")}


def test_one_that_the_models_code_never_reads():
    def attach():
        model = qwen3_vl()
        for part in parts_of(model).values():
            part.my_lock = threading.Lock()
        return model

    assert hits_around(attach, lambda model: None) == (1, 17)


def test_turning_the_option_off_frees_the_entries():
    model = qwen3_vl()
    accel.patch_all(reuse=True)
    ask(model, PROMPT)
    assert accel.status().reuse.host_bytes
    accel.patch_all()
    assert not accel.status().reuse.host_bytes
