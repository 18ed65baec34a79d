"""Which kernel attends on a GPU, and on what shapes."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import family_models
import pytest
import torch
from torch.nn import attention as switch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import accel
import accel.plugin
from accel._compact._plan import Plan
from accel._dispatch._accuracy import compare, maker
from accel._dispatch._select import candidates_for, validate
from accel._models._families import FAMILIES
from accel._models._released import RELEASED
from accel._registry._op import OPS
from accel.ops._varlen_attention import varlen_attention
from accel.patches.transformers.attention_cost import NOT_REPAID, compacting_repays
from helpers import FUNCTIONS, assert_close, fallbacks
from shared_batches import batch_of, like_stock, step

pytestmark = pytest.mark.rig("cuda")
BF16 = torch.bfloat16
FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)
each_op = pytest.mark.parametrize("name", ["varlen_attention", "prefix_attention"])
FORWARD_AND_BACKWARD = ["_flash_attention_forward", "_flash_attention_backward"]


@pytest.fixture
def generation():
    return torch.cuda.get_device_capability()[0]


@pytest.fixture
def ampere(generation):
    if generation < 8:
        pytest.skip("FlashAttention needs Ampere or later")


@pytest.fixture
def cudnn(ampere):
    """SDPA prefers it, as by default on Hopper and Blackwell."""
    q = torch.empty(1, 2, 64, 64, dtype=BF16, device="cuda")
    torch._fused_sdp_choice(q, q, q)  # the first choice sets the default order
    with sdpa_kernel([CUDNN, FLASH, EFFICIENT, MATH], set_priority=True):
        yield


def pretend(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    accel.unpatch_all()  # which forgets the routes


class Attentions(TorchDispatchMode):
    """Notes PyTorch's attention operators on the GPU. The math kernel shows as its softmax."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if ("attention" in name or name == "_safe_softmax") and args[0].is_cuda:
            self.names.append(name)
            self.shapes.append((name, *(tuple(t.shape) for t in args[:2] if isinstance(t, torch.Tensor))))
        return func(*args, **kwargs or {})

    def given_to_cudnn(self):
        return {shapes for shapes in self.shapes if "cudnn" in shapes[0]}


def inputs(name, lengths=(9, 30), width=64, *, causal=True, dtype=BF16):
    """After a prefix, each sequence has five more keys than queries."""
    make, lengths = maker("cuda", dtype), list(lengths)
    keys = [n + 5 * (name == "prefix_attention") for n in lengths]
    tensors = make(sum(lengths), 4, width), *make(2, sum(keys), 2, width)
    offsets = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device="cuda") for each in (lengths, keys)]
    if name == "prefix_attention":
        return *tensors, *offsets, lengths, keys, width**-0.5
    return *tensors, offsets[0], lengths, width**-0.5, causal


def operators(name, args, run=None):
    """Requires right results and gradients of the op, and names the attention operators that gave them."""
    with Attentions() as seen:
        compare(OPS[name], run or FUNCTIONS[name], args, backward=True)
    return seen.names


@pytest.mark.parametrize(
    "change",
    [
        lambda q, offsets: (q, offsets),
        lambda q, offsets: (q, offsets.long()),
        lambda q, offsets: (q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q), offsets),
        lambda q, offsets: (q[:1].expand_as(q), offsets),
    ],
    ids=["plain", "int64 offsets", "misaligned", "expanded"],
)
def test_all_sequences_go_to_flash_attention_at_once(ampere, change):
    q, k, v, offsets, *rest = inputs("varlen_attention", [1, 30, 9])
    q, offsets = change(q, offsets)
    assert operators("varlen_attention", (q, k, v, offsets, *rest)) == FORWARD_AND_BACKWARD


@each_op
def test_heads_of_256_get_flash_attention(ampere, name):
    assert operators(name, inputs(name, width=256)) == FORWARD_AND_BACKWARD
    assert not fallbacks()


@pytest.mark.parametrize(("lengths", "width"), [([3, 0, 5], 64), ([3, 5], 36), ([3, 5], 264)])
def test_attention_beyond_flash_attentions_limits(lengths, width):
    args = inputs("varlen_attention", lengths, width, causal=False, dtype=torch.float16)
    assert "_flash_attention_forward" not in operators("varlen_attention", args)
    assert "heads of up to 256" in fallbacks()


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1)], ids=str)
def test_the_widths_that_have_no_backward_on_some_cards(monkeypatch, capability):
    pretend(monkeypatch, capability)
    op = OPS["varlen_attention"]
    kernel = candidates_for(op, torch.device("cuda", 0))[-1]
    for width in (192, 200, 224, 232):
        args = inputs(op.name, width=width)
        assert not kernel.refusal(args)
        lacks_it = width in (200, 224) and capability not in [(8, 0), (9, 0)]
        assert ("has no backward" in (kernel.refusal(op.needing_gradients(args)) or "")) == lacks_it


@each_op
def test_attention_obeys_the_users_choice_of_kernel(ampere, name):
    args = inputs(name)
    assert operators(name, args) == FORWARD_AND_BACKWARD
    with sdpa_kernel(MATH):
        assert set(operators(name, args)) == {"_safe_softmax"}
        accel.unpatch_all()  # which forgets the routes
        assert set(operators(name, args)) == {"_safe_softmax"}
    assert "FlashAttention is switched off" in fallbacks(), "so no check can pass without it"
    assert operators(name, args) == FORWARD_AND_BACKWARD


@each_op
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_check_is_the_same_whatever_sdpa_would_choose(ampere, name, dtype):
    op, allowed = OPS[name], []
    kernel, args = candidates_for(op, torch.device("cuda", 0))[-1].kernel, inputs(name, [7, 150], 128, dtype=dtype)
    for others in ([], [MATH], [EFFICIENT, MATH], [CUDNN, EFFICIENT, MATH]):
        with sdpa_kernel([*others, FLASH], set_priority=True), Attentions() as seen:
            allowed.append([error.allowed for error in compare(op, kernel.forward, args, backward=True)])
        assert seen.names == FORWARD_AND_BACKWARD, "the kernel's own, so cuDNN plans nothing for a check"
    assert allowed[1:] == [pytest.approx(allowed[0], rel=0.01)] * 3


@pytest.mark.parametrize(
    ("lengths", "causal", "in_turn"),
    [([40, 24], False, True), ([40, 24], True, False), ([9, 24], False, False)],
    ids=["large images", "packed text", "small images"],
)
def test_large_images_are_left_to_cudnn(cudnn, monkeypatch, lengths, causal, in_turn):
    monkeypatch.setattr("accel.backends.cuda.attention._LONG", 30)
    args = inputs("varlen_attention", lengths, causal=causal)
    with sdpa_kernel([FLASH, MATH]):
        assert operators("varlen_attention", args) == FORWARD_AND_BACKWARD
    accel.unpatch_all()  # which forgets the routes
    assert ["cudnn" in name for name in operators("varlen_attention", args)] == ([True] * 4 if in_turn else [False] * 2)
    assert ("cuDNN is estimated to be faster" in fallbacks()) == in_turn


def test_one_image_is_stocks_call_and_one_row_of_text_is_not(cudnn):
    image, text = (inputs("varlen_attention", [37], causal=causal) for causal in (False, True))
    assert ["cudnn" in name for name in operators("varlen_attention", image, varlen_attention)] == [True] * 2
    assert operators("varlen_attention", text, varlen_attention) == FORWARD_AND_BACKWARD


@each_op
def test_the_references_give_cudnn_no_length_of_text(cudnn, name):
    assert set(operators(name, inputs(name), OPS[name].reference)) == {
        "_efficient_attention_forward",
        "_efficient_attention_backward",
    }


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_references_stay_off_the_math_kernel(monkeypatch, name, dtype):
    """Before torch 2.14 the memory-efficient kernel takes no grouped heads. In fp32 or on a T4, no other does."""
    choose, attend = torch._fused_sdp_choice, torch.nn.functional.scaled_dot_product_attention

    def as_before(function):
        def call(q, *args, enable_gqa=False, **options):
            with sdpa_kernel(MATH if enable_gqa else [EFFICIENT, MATH]):
                return function(q, *args, enable_gqa=enable_gqa, **options)

        return call

    monkeypatch.setattr(torch, "_fused_sdp_choice", as_before(choose))
    monkeypatch.setattr("accel.ops._attention.sdpa_kernels.scaled_dot_product_attention", as_before(attend))
    names = operators(name, inputs(name, dtype=dtype), OPS[name].reference)
    assert ["efficient" in name for name in names] == [True] * 4


def text_model(width=64):
    model = family_models.build("qwen3_vl", "sdpa")
    model.config.text_config.head_dim = width
    return type(model)._from_config(model.config, attn_implementation="sdpa").to("cuda", BF16)


def packed(*lengths):
    positions = torch.cat([torch.arange(n) for n in lengths])[None].cuda()
    return {"input_ids": positions + 1, "position_ids": positions.expand(4, 1, -1), "use_cache": False}


PROMPT = list(range(1, 20))


@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize(
    "batch",
    [
        lambda: packed(9, 14, 5),
        lambda: batch_of([PROMPT], [5], "cuda"),
        lambda: batch_of([[*PROMPT, 30, 31], [*PROMPT, 40]], device="cuda"),
    ],
    ids=["a packed row", "a lone padded row", "a shared prompt"],
)
def test_a_model_gives_cudnn_none_of_its_new_lengths(cudnn, batch, width):
    model, batch = text_model(width), batch()
    stock = model(**batch).logits
    accel.patch_all(only=["packed_attention"], compact=True, strict=True)
    with Attentions() as seen:
        logits = model(**batch).logits
    assert seen.names == ["_flash_attention_forward"] * 2
    real = batch.get("attention_mask", batch["input_ids"]) != 0
    assert_close(logits[real], stock[real], 2e-2)


@pytest.mark.parametrize(("lengths", "repaid"), [((60, 2), False), ((31, 31), True)])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_long_sample_is_left_to_blackwells_cudnn(cudnn, monkeypatch, lengths, repaid, reentrant):
    pretend(monkeypatch, (10, 0))
    model, batch = text_model().train(), packed(*lengths)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run():
        model.zero_grad()
        with Attentions() as seen:
            model(**batch, labels=batch["input_ids"]).loss.backward()
        return model.get_input_embeddings().weight.grad, seen.given_to_cudnn()

    stock, stocks_shapes = run()
    accel.patch_all(only=["packed_attention"], strict=True)
    gradient, shapes = run()
    assert stocks_shapes
    assert shapes == (set() if repaid else stocks_shapes)
    assert fallbacks() == ("" if repaid else NOT_REPAID)
    assert_close(gradient, stock, 2e-2 if repaid else 1e-2)


@pytest.mark.parametrize("lengths", [(60, 2), (31, 31)], ids=["not repaid", "repaid"])
def test_the_estimate_leaves_selective_checkpointing_alone(cudnn, monkeypatch, lengths):
    """That hands out saved results by their order, so a layer must call the same operators in both of its runs."""

    def all_but_matmuls(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if "mm" in str(operator) else CheckpointPolicy.MUST_SAVE

    def gradient():
        loss = model(**batch, labels=batch["input_ids"]).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)

    pretend(monkeypatch, (10, 0))
    model, batch = text_model().train(), packed(*lengths)
    contexts = partial(create_selective_checkpoint_contexts, all_but_matmuls)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    stock = gradient()
    accel.patch_all(only=["packed_attention"], strict=True)
    assert_close(gradient(), stock, 2e-2)


def test_linear_attention_keeps_samples_apart_beside_stocks_mask(cudnn, generation, monkeypatch):
    """Also in a layer on another device, to which the masks are moved."""
    if generation < 9:
        pytest.skip("cuDNN takes heads of 256 from Hopper on")
    pretend(monkeypatch, (10, 0))
    model = family_models.build("qwen3_5", "sdpa").to("cuda", BF16).model.language_model
    first = model.layers[0]
    model.layers.append(first)  # so that a linear attention follows a full one
    model.config.layer_types = [*model.config.layer_types, "linear_attention"]
    model.config.num_hidden_layers += 1
    attend = first.forward

    def moving_the_mask(*args, attention_mask, **options):
        moved = attention_mask if attention_mask is None else attention_mask.cpu().cuda()
        return attend(*args, attention_mask=moved, **options)

    batch = packed(60, 2)
    alone = model(input_ids=batch["input_ids"][:, 60:], use_cache=False).last_hidden_state
    accel.patch_all(only=["packed_attention"], strict=True)
    first.forward = moving_the_mask
    assert_close(model(**batch).last_hidden_state[:, 60:], alone, 2e-2)
    assert fallbacks() == NOT_REPAID


@pytest.mark.parametrize("allowed", [CUDNN, FLASH], ids=lambda kernel: kernel.name)
def test_the_reference_runs_where_no_allowed_kernel_takes_its_shapes(ampere, allowed):
    """Stock's whole rows may suit that kernel, while single queries, or a mask for a prefix, do not."""
    name = "prefix_attention"
    with sdpa_kernel(allowed):
        assert operators(name, inputs(name, [9, 1]), OPS[name].reference)


@each_op
@pytest.mark.parametrize("raises", [False, True])
def test_the_estimate_treats_a_plugins_kernel_as_the_dispatcher_does(add_plugin, name, raises):
    """Its `refuses` sees valid arguments, and an error in it only switches the kernel off."""

    def refuses(*args):
        validate(OPS[name], args)
        if raises:
            raise RuntimeError("no driver")

    kernel = accel.plugin.Kernel(name, lambda *args: OPS[name].reference(*args), refuses=refuses, composite=True)
    add_plugin(accel.Backend("mine", "cuda", lambda: [kernel]))
    rows = [[*PROMPT, 30, 31], [*PROMPT, 40]] if name == "prefix_attention" else [PROMPT, [30, 31]]
    model, batch = text_model(), batch_of(rows, device="cuda")
    like_stock(lambda: step(model, batch), 2e-2, only=["packed_attention", "mine"])
    (mine,) = (k for k in accel.status().kernels if k.backend == "mine")
    assert (mine.state == "off", mine.calls) == (raises, 0 if raises else 2)


def test_a_packed_row_runs_where_stocks_mask_has_no_kernel(ampere):
    model, batch = text_model(), packed(9, 14)
    stock = model(**batch).logits
    accel.patch_all(only=["packed_attention"], strict=True)
    with sdpa_kernel(FLASH):
        assert_close(model(**batch).logits, stock, 2e-2)


def repays_at_8b(implementation, tokens, shared, padding=0):
    """For two rows, of which the second has the `shared` tokens and the `padding`."""
    config = SimpleNamespace(**RELEASED["Qwen3-VL-8B"]["text_config"], _attn_implementation=implementation)
    real = torch.ones(2, tokens, dtype=torch.bool)
    real[1, tokens - padding :] = False
    plan = Plan.of(real, torch.zeros_like(real), [0, 0], [0, shared], torch.device("cpu"))
    embeds = torch.empty(1, dtype=BF16, device="cuda")
    return compacting_repays(config, embeds, [tokens, tokens - padding], plan)


@pytest.mark.parametrize(
    ("implementation", "tokens", "shared", "padding", "repaid"),
    [
        ("flash_attention_3", 16384, 2048, 0, False),
        ("kernels-community/vllm-flash-attn3", 16384, 2048, 0, False),
        ("flash_attention_4", 16384, 0, 2048, False),
        ("sdpa", 16384, 2048, 0, False),
        ("sdpa", 16384, 0, 1, True),  # stock then has a mask, and skips nothing
        ("flash_attention_3", 16384, 15360, 0, True),
        ("flash_attention_3", 512, 64, 0, True),
        ("flash_attention_2", 16384, 0, 1, True),
        ("eager", 16384, 0, 1, True),
    ],
)
def test_what_repays_flash_attention_2_on_hopper(cudnn, monkeypatch, implementation, tokens, shared, padding, repaid):
    pretend(monkeypatch, (9, 0))
    assert repays_at_8b(implementation, tokens, shared, padding) == repaid
    pretend(monkeypatch, (8, 0))
    assert repays_at_8b(implementation, tokens, shared, padding), "where no kernel is faster"


def test_compact_leaves_a_batch_to_cudnn_and_says_so(cudnn, monkeypatch):
    pretend(monkeypatch, (9, 0))
    model, prompt = text_model(), [1 + n % 200 for n in range(300)]
    batch = batch_of([prompt, prompt[:20] + prompt[:19:-1]], device="cuda")
    saved = like_stock(lambda: step(model, batch), 2e-2, only=["packed_attention"])
    assert (saved.shared_tokens, fallbacks()) == (0, NOT_REPAID)
    assert like_stock(
        lambda: step(model, batch_of([prompt] * 2, device="cuda")), 2e-2, only=["packed_attention"]
    ).shared_tokens


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES if "compact" in family.patches])
def test_the_estimate_can_read_each_familys_config(monkeypatch, model_type):
    pretend(monkeypatch, (9, 0))
    config = family_models.build(model_type).config.get_text_config()
    config._attn_implementation_internal = "flash_attention_3"
    real, embeds = torch.ones(2, 4096, dtype=torch.bool), torch.empty(1, dtype=BF16, device="cuda")
    for shared in (256, 4096):
        plan = Plan.of(real, ~real, [0, 0], [0, shared], torch.device("cpu"))
        assert compacting_repays(config, embeds, [4096] * 2, plan) == (shared == 4096)


def attend(q, k, v, q_offsets, k_offsets, scale, causal):
    lengths = [offsets.diff().tolist() for offsets in (q_offsets, k_offsets)]
    wide = [t.cpu().float() for t in (q, k, v)]
    if causal:
        return OPS["prefix_attention"].reference(*wide, None, None, *lengths, scale).to(q)
    return OPS["varlen_attention"].reference(*wide, None, lengths[0], scale, False).to(q)


@pytest.fixture(params=[3, 4])
def newer(request, generation, add_plugin, monkeypatch, tmp_path):
    """Installs a stand-in for FlashAttention 3 or 4, which PyTorch's own switch then finds."""
    from accel.backends.cuda import attention

    number = request.param
    if generation not in {3: (9,), 4: (9, 10)}[number] or not hasattr(switch, "restore_flash_attention_impl"):
        pytest.skip("this version does not run here")
    package = SimpleNamespace(name=f"FA{number}", number=number, calls=[], factor=1.0, error=None)

    def forward(q, k, v, *settings):
        package.calls.append("forward")
        if package.error:
            raise package.error
        return attend(q, k, v, *settings) * package.factor, torch.zeros(q.shape[1], len(q), device=q.device), None, None

    def backward(grad_out, q, k, v, *settings):
        package.calls.append("backward")
        # Below an operator autograd is off, and a new thread has it on.
        with ThreadPoolExecutor(1) as thread:
            on_host = [t.cpu() if isinstance(t, torch.Tensor) else t for t in (q, k, v, grad_out, *settings)]
            return [t.to(q) for t in thread.submit(gradients, *on_host).result()]

    def gradients(q, k, v, grad_out, *settings):
        leaves = [t.detach().requires_grad_() for t in (q, k, v)]
        return torch.autograd.grad(attend(*leaves, *settings), leaves, grad_out)

    def backward_of_3(grad_out, q, k, v, out, lse, dq, dk, dv, *rest):
        for result, gradient in zip((dq, dk, dv), backward(grad_out, q, k, v, *rest[:2], *rest[6:8]), strict=True):
            result.copy_(gradient)

    def settings_of_4(options):
        return map(options.get, ["cu_seqlens_q", "cu_seqlens_k", "softmax_scale", "causal"])

    module = SimpleNamespace(
        fwd=lambda *args: forward(*args[:3], *args[7:9], *args[23:25]),
        bwd=backward_of_3,
        _flash_attn_fwd=lambda *qkv, **options: forward(*qkv, *settings_of_4(options)),
        _flash_attn_bwd=lambda q, k, v, out, grad, lse, **options: backward(grad, q, k, v, *settings_of_4(options)),
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface" if number == 3 else "flash_attn.cute.interface", module)
    monkeypatch.setattr(torch.ops, "flash_attn_3", module, raising=False)
    switch._fa4._fa4_import_module.cache_clear()
    (tmp_path / f"flash_attn_{number}-1.dist-info").mkdir()
    (tmp_path / f"flash_attn_{number}-1.dist-info/METADATA").write_text(f"Name: flash-attn-{number}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    add_plugin(accel.Backend("newer", "cuda", attention.kernels))
    yield package
    switch._fa4._fa4_import_module.cache_clear()


@pytest.fixture
def always_worth_it(monkeypatch):
    monkeypatch.setattr("accel.backends.cuda.attention._WORTH_SWITCHING", 0)


def serving(name, args):
    def calls():
        return {(k.backend, k.device, k.name): k.calls for k in accel.status().kernels if k.op == name}

    before = calls()
    compare(OPS[name], FUNCTIONS[name], args, backward=True)
    return [kernel[-1] for kernel, count in calls().items() if count > before.get(kernel, 0)]


@each_op
def test_a_newer_version_serves_both_ways_and_never_stocks_sdpa(newer, always_worth_it, name):
    args = inputs(name)
    assert serving(name, args) == [f"flash_attention_{newer.number}_{name.partition('_')[0]}"]
    assert newer.calls == ["forward", "backward"] * 2, "the first-use check, and the call"

    newer.calls.clear()
    args = OPS[name].needing_gradients(args)
    result = FUNCTIONS[name](*args)
    assert switch.current_flash_attention_impl() is None
    with sdpa_kernel(FLASH):
        torch.nn.functional.scaled_dot_product_attention(*[args[0][None]] * 3).sum().backward()
    accel.unpatch_all()
    result.sum().backward()
    assert newer.calls == ["forward", "backward"]
    assert switch.current_flash_attention_impl() is None
    assert not fallbacks()


def test_little_work_is_not_worth_the_switch(newer):
    assert serving("varlen_attention", inputs("varlen_attention")) == ["flash_attention_varlen"]
    assert not newer.calls
    assert not fallbacks()


@pytest.mark.parametrize("fault", [{"factor": 1.01}, {"error": RuntimeError("no such head")}], ids=["wrong", "raises"])
def test_a_faulty_newer_version_leaves_version_2(newer, always_worth_it, fault):
    vars(newer).update(fault)
    assert serving("prefix_attention", inputs("prefix_attention")) == ["flash_attention_prefix"]
    assert [k.name for k in accel.status().kernels if k.state == "off"] == [f"flash_attention_{newer.number}_prefix"]
    assert switch.current_flash_attention_impl() is None


@contextlib.contextmanager
def switched_by_the_user(name):
    switch.activate_flash_attention_impl(name)
    try:
        yield
        assert switch.current_flash_attention_impl() == name
    finally:
        switch.restore_flash_attention_impl()


def test_the_users_own_switch_is_checked_anew_and_left_on(newer):
    name = "varlen_attention"
    assert serving(name, inputs(name)) == ["flash_attention_varlen"]
    with switched_by_the_user(newer.name):
        assert serving(name, inputs(name, [4, 11])) == [f"flash_attention_{newer.number}_varlen"]
        accel.unpatch_all()
    assert newer.calls == ["forward", "backward"] * 2


def test_deterministic_algorithms_keep_version_2(newer, always_worth_it):
    name = "varlen_attention"
    serving(name, inputs(name))
    newer.calls.clear()
    torch.use_deterministic_algorithms(True)
    try:
        assert serving(name, inputs(name, [4, 11])) == ["flash_attention_varlen"]
        assert operators(name, inputs(name)) == FORWARD_AND_BACKWARD, "though the route is remembered"
    finally:
        torch.use_deterministic_algorithms(False)
    assert not newer.calls


def test_with_a_newer_version_nothing_has_to_be_repaid(newer, cudnn):
    assert repays_at_8b("flash_attention_3", 16384, 2048)
    assert repays_at_8b("sdpa", 16384, 2048)
    assert not newer.calls
