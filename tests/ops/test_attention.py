"""What the attention ops promise beyond their numbers: a second derivative, and memory that grows with the length."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from plain_attention import assert_second_derivative_is_right, plainly
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from accel._dispatch._accuracy import maker, relative_error
from accel._registry._op import OPS
from accel.ops._attention.sdpa_kernels import repeated, sdpa
from helpers import FUNCTIONS, assert_close, can_serve, fallbacks, first_sample, kernel_calls, lacks_tensor_cores

BF16, FP32 = torch.bfloat16, torch.float32
each_attention = pytest.mark.parametrize("name", ["attention", "varlen_attention", "prefix_attention"])
kernel_and_reference = pytest.mark.parametrize("reference", [False, True], ids=["kernel", "reference"])


class Watch(TorchDispatchMode):
    """Notes the operators that are no views, and adds up the bytes of their results."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
            self.bytes += sum(t.untyped_storage().nbytes() for t in tree_leaves(results) if torch.is_tensor(t))
        return results


def sequences(name, q_lengths, k_lengths, device, dtype, width=16):
    make = maker(device, dtype)
    qkv = make(sum(q_lengths), 2, width), make(sum(k_lengths), 1, width), make(sum(k_lengths), 1, width)
    totals = [torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=device) for n in (q_lengths, k_lengths)]
    rest = (totals[0], q_lengths, 0.3, True) if name == "varlen_attention" else (*totals, q_lengths, k_lengths, 0.3)
    return OPS[name].needing_gradients((*qkv, *rest))


def with_gradients(run, args):
    out = run(*args)
    return out, *torch.autograd.grad(out, args[:3], maker(out.device, args[0].dtype, 1)(*out.shape).to(out.dtype))


@pytest.mark.cuda_ci
@each_attention
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-4), (BF16, 3e-2)], ids=["fp32", "bf16"])
def test_second_derivative(target, name, dtype, tolerance):
    with kernel_calls(target.backend) as calls:
        for args in OPS[name].samples(maker(target.device, dtype)).values():
            assert_second_derivative_is_right(name, args, tolerance)
    assert calls[name] or dtype == FP32 or not can_serve(name, target.device)
    assert ("unsupported", "the backward") in fallbacks(name)


@each_attention
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)], ids=str)
def test_second_derivative_in_a_checkpoint_and_with_frozen_arguments(target, name, frozen):
    run = partial(checkpoint, FUNCTIONS[name], use_reentrant=False)
    assert_second_derivative_is_right(name, first_sample(OPS[name], maker(target.device, BF16)), 3e-2, run, frozen)


def test_second_derivative_when_the_keys_are_the_queries():
    q, _, _, *rest = sequences("varlen_attention", [5, 9], [5, 9], "cpu", FP32)

    def second(run):
        (first,) = torch.autograd.grad(run(q, q, 2 * q, *rest).pow(3).sum(), q, create_graph=True)
        return torch.autograd.grad(first.pow(2).sum(), q)

    assert_close(second(FUNCTIONS["varlen_attention"]), second(partial(plainly, "varlen_attention")), 1e-4)


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="its kernels keep copies of grouped heads, not k and v")
@each_attention
@kernel_and_reference
def test_an_ordinary_backward_pays_nothing_for_the_second_derivative(target, monkeypatch, name, reference):
    args = OPS[name].needing_gradients(first_sample(OPS[name], maker(target.device, BF16)))
    run = OPS[name].reference if reference else FUNCTIONS[name]

    def cost():
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
            return tensor.detach()

        with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            with_gradients(run, args)
        given = {t.untyped_storage()._cdata for t in args[:3]}
        return watch.names, watch.bytes, sum(each.nbytes() for key, each in kept.items() if key not in given)

    with_gradients(run, args)  # the first-use check
    ours = cost()
    monkeypatch.setattr("accel.ops._attention.second_derivative.transform", lambda: True)  # which leaves it out
    assert ours == cost()


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(300, 1100), (520, 700)], ids=["a long prefix", "a short one"])
def test_many_queries_are_as_exact_as_with_a_dense_mask(target, queries, keys, dtype):
    name = "prefix_attention"
    args = sequences(name, [queries], [keys], target.device, dtype)

    def with_a_dense_mask(*args):
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).to(target.device)
        q, k, v = (t.transpose(0, 1)[None] for t in args[:3])
        if not q.is_cpu or torch.__version__ < (2, 9):  # since then, the CPU's kernel takes grouped heads
            k, v = repeated(q, k, v)
        return sdpa(q, k, v, mask, args[-1], False)[0].transpose(0, 1)

    truths = with_gradients(
        partial(plainly, name), [*(t.detach().cpu().double().requires_grad_() for t in args[:3]), *args[3:]]
    )
    results = (with_gradients(run, args) for run in (OPS[name].reference, with_a_dense_mask))
    for ours, dense, truth in zip(*results, truths, strict=True):
        assert relative_error(ours, truth) <= 1.1 * relative_error(dense, truth) + 1e-6


def test_many_queries_obey_the_users_choice_of_kernel():
    args = sequences("prefix_attention", [300, 300], [700, 400], "cpu", FP32)
    expected = with_gradients(FUNCTIONS["prefix_attention"], args)
    for allowed in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION):  # the CPU has no kernel of the second kind
        with sdpa_kernel(allowed):
            assert_close(with_gradients(FUNCTIONS["prefix_attention"], args), expected)


@kernel_and_reference
@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        pytest.param("prefix_attention", lambda n: ([300 * n], [700 * n]), id="a long prefix"),
        pytest.param("prefix_attention", lambda n: ([600 * n], [700 * n]), id="a short prefix"),
        pytest.param("varlen_attention", lambda n: ([700 * n, 5],) * 2, id="a long sequence"),
        pytest.param("varlen_attention", lambda n: ([8] * 10 * n,) * 2, id="many sequences"),
        pytest.param("prefix_attention", lambda n: ([3] * 10 * n, [8] * 10 * n), id="many prefixes"),
    ],
)
def test_twice_the_tokens_take_twice_the_memory(target, name, lengths, reference):
    if lacks_tensor_cores(target.device):
        pytest.skip("in bf16, PyTorch's attention builds all the scores on this card")

    def allocated(n):
        run, args = (
            OPS[name].reference if reference else FUNCTIONS[name],
            sequences(name, *lengths(n), target.device, BF16),
        )
        with Watch() as watch:
            with_gradients(run, args)
        return watch.bytes

    allocated(1)  # which makes what is made once
    assert allocated(2) <= 2.1 * allocated(1)
