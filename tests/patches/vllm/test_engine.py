"""The real engine, in this process so that patches can go on and off."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
import rollout
from accel._cli import demo_inputs
from accel._registry._op import OPS
from helpers import kernel_calls

pytestmark = pytest.mark.rig("vllm")


@pytest.fixture(scope="module", params=[("qwen3_vl", 4), ("qwen3_vl_moe", 2)], ids=["dense", "moe"])
def llm(request, tmp_path_factory):
    checkpoint = rollout.save_checkpoint(tmp_path_factory.mktemp("tiny"), *request.param)
    with rollout.in_this_process(checkpoint) as llm:
        (llm.text_model,) = llm.apply_model(lambda model: model.language_model.model)
        llm.rotary = llm.text_model.layers[0].self_attn.rotary_emb
        llm.checkpoint, llm.stock = checkpoint, rollout.from_vllm(llm)
        rollout.assert_same(llm.stock, rollout.from_transformers(checkpoint))
        yield llm


class Watch(TorchDispatchMode):
    """The text model's forwards, and the tables that they gather."""

    def __init__(self, llm):
        super().__init__()
        self.llm, self.steps, self.tables = llm, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.index.Tensor and args[0] is self.llm.rotary.cos_sin_cache:
            self.tables.append(weakref.ref(result.untyped_storage()))
        return result


@contextlib.contextmanager
def watching(llm):
    watch, forward = Watch(llm), llm.text_model.forward

    def watched(*args, **kwargs):
        watch.steps += 1
        with watch:
            return forward(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(llm.text_model), "forward", watched)
        yield watch


def test_stocks_answers_from_one_table_for_each_step(llm):
    layers = len(llm.text_model.layers)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls, watching(llm) as patched:
        rollout.assert_same(rollout.from_vllm(llm), llm.stock)
    assert len(patched.tables) == patched.steps > rollout.STEPS  # prefill took several
    dense_layers = layers if "Moe" not in type(llm.text_model).__name__ else 1
    assert calls["rms_norm"] + calls["add_rms_norm"] == (2 * layers + 1) * patched.steps
    assert calls["add_rms_norm"] >= (2 * layers - 1) * patched.steps
    assert calls["norm_rotary_qk"] == layers * patched.steps
    assert calls["add_layer_norm"] >= 4  # in each block of the tower, for the images and for the video
    assert calls["rotary_qk"] == calls["add_layer_norm"] + patched.steps  # where it makes the table
    assert calls["swiglu"] >= dense_layers * patched.steps

    accel.unpatch_all()
    with kernel_calls("cpu") as calls, watching(llm) as stock:
        assert rollout.from_vllm(llm) == llm.stock
    assert (len(stock.tables), calls) == (layers * stock.steps, {})


@pytest.mark.on_demand
def test_the_towers_loaded_weights_reach_a_matmul_with_gelu(llm, add_plugin):
    add_plugin(accel.Backend("mine", "cpu", lambda: [accel.Kernel("linear_gelu", OPS["linear_gelu"].reference)]))
    accel.patch_all(strict=True)
    with kernel_calls("mine") as calls:
        rollout.assert_same(rollout.from_vllm(llm), llm.stock)
    assert calls["linear_gelu"] >= 4


def test_the_table_alone_changes_no_bit(llm):
    accel.patch_all(only="vllm_cos_sin", strict=True)
    with watching(llm) as watch:
        assert rollout.from_vllm(llm) == llm.stock
    assert len(watch.tables) == watch.steps


@pytest.fixture
def forward(llm, monkeypatch):
    """The text model outside the engine: its attention, which needs the engine, becomes a function of q and k."""
    from vllm.forward_context import set_forward_context

    for layer in llm.text_model.layers:
        monkeypatch.setattr(layer.self_attn.attn, "forward", lambda q, k, v: q * k.repeat(1, 2))
    embeddings = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))

    def run(positions):
        with torch.no_grad(), set_forward_context(None, llm.llm_engine.vllm_config, num_tokens=5):
            return llm.text_model(None, positions, inputs_embeds=embeddings.clone())

    return run


def positions(seed):
    return torch.randint(200, (3, 6), generator=torch.Generator().manual_seed(seed))[:, :5]


@pytest.mark.parametrize("flat", [False, True], ids=["three axes", "one axis"])
def test_q_and_k_take_one_kernel_in_each_layer_without_hooks(llm, forward, flat):
    places, layers = positions(0)[0] if flat else positions(0), llm.text_model.layers
    stock = forward(places)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        torch.testing.assert_close(forward(places), stock)
    assert calls["norm_rotary_qk"] == len(layers)
    for name in ("q_norm", "k_norm", "rotary_emb"):
        seen, module = [], getattr(layers[0].self_attn, name)
        with module.register_forward_hook(lambda *_, seen=seen: seen.append(1)), kernel_calls("cpu") as calls:
            torch.testing.assert_close(forward(places), stock)
        assert calls["norm_rotary_qk"] == len(layers) - len(seen) < len(layers)  # the layers share one rotary


def test_no_table_outlives_a_forward_even_one_that_raises(llm, forward):
    def fail(*_):
        raise KeyboardInterrupt

    stock, buffer = forward(positions(1)), positions(0)
    accel.patch_all(only="vllm_cos_sin", strict=True)
    with watching(llm) as watch:
        forward(buffer)
        with llm.text_model.layers[1].register_forward_pre_hook(fail), contextlib.suppress(KeyboardInterrupt):
            forward(buffer)
        assert torch.equal(forward(buffer.copy_(positions(1))), stock)
    gc.collect()
    assert [table() for table in watch.tables] == [None] * 3
    assert not vars(buffer)


def test_a_draft_model_that_shares_the_rotary_gets_its_own_positions(llm, forward):
    def draft(*_):
        drafts.append(llm.rotary(positions(7), torch.ones(5, 512), torch.ones(5, 256)))

    drafts = []
    with llm.text_model.layers[1].register_forward_pre_hook(draft):
        stock = forward(positions(0))
        accel.patch_all(strict=True)
        torch.testing.assert_close(forward(positions(0)), stock)
    draft()
    torch.testing.assert_close(drafts[1:], drafts[:1] * 2)


def test_reloaded_weights_and_tables_are_used(llm, forward, monkeypatch):
    accel.patch_all(strict=True)
    before, norm = forward(positions(0)), llm.text_model.layers[1].self_attn.q_norm
    monkeypatch.setitem(llm.rotary._buffers, "cos_sin_cache", llm.rotary.cos_sin_cache.flip(0))
    monkeypatch.setitem(norm._parameters, "weight", torch.nn.Parameter(norm.weight * 2))
    after = forward(positions(0))
    accel.unpatch_all()
    torch.testing.assert_close(after, forward(positions(0)))
    assert not torch.allclose(after, before, atol=1e-2)


def test_a_recorded_forward_replays_on_new_positions(llm, forward, monkeypatch):
    """As a GPU's graph would: the table is built inside it, and the host reads no value, which make_fx refuses."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def as_if_captured(buffer):
        """Unlike a capture, make_fx intercepts modules and functions too, for which any splice falls back."""
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as modes:
            patch.setattr(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl)
            while torch._C._len_torch_function_stack():
                modes.enter_context(torch.overrides._pop_mode_temporarily())
            return forward(buffer)

    for layer in llm.text_model.layers:
        monkeypatch.setattr(layer.mlp, "forward", torch.sin)  # the rig's experts do read values
        for linear in (layer.self_attn.qkv_proj, layer.self_attn.o_proj):  # make_fx cannot follow vLLM's parameters
            monkeypatch.setitem(linear._parameters, "weight", torch.nn.Parameter(linear.weight.data))
    stock = forward(positions(1))
    accel.patch_all(strict=True)
    forward(positions(0))  # warm-up
    graph = make_fx(as_if_captured)(positions(0))
    torch.testing.assert_close(graph(positions(1)), stock)
    assert sum(node.target is torch.ops.aten.index.Tensor for node in graph.graph.nodes) == 1


def test_the_workers_report_their_status(llm):
    accel.patch_all(skip="swiglu", strict=True)
    (status,) = llm.collective_rpc("accel_status")
    states = {p["name"]: p["state"] for p in status["patches"] if ".layers." in p["module"]}
    assert states == {
        "vllm_cos_sin": "applied",
        "vllm_norm": "applied",
        "vllm_mlp": "skipped",
        "vllm_rotary": "applied",
    }


def test_pushed_weights_give_the_trained_models_log_probs(llm):
    original, processor = demo_inputs.checkpoint(llm.checkpoint, torch.float32)
    model = rollout.trained(copy.deepcopy(original), experts="moe" in original.config.model_type)
    expected = rollout.from_model(model, processor, rollout.REQUESTS[:1])
    assert expected[0][0] != pytest.approx(llm.stock[0][0], abs=0.01)
    accel.patch_all(strict=True)
    try:
        rollout.push(llm, model)
        rollout.assert_same(rollout.from_vllm(llm, rollout.REQUESTS[:1]), expected)
    finally:
        rollout.push(llm, original)
