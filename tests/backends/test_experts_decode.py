"""The kernels for the experts of a few tokens."""

import pytest
import torch

import accel
from accel._dispatch._accuracy import compare, maker
from accel._registry._op import FLOATS, OPS
from helpers import FUNCTIONS, assert_close, fallbacks, on_demand, require_kernels, slow_in_triton

OP = OPS["experts"]
CHOICES = {  # of 20 experts
    "one token": [[19, 0, 7, 3, 12, 4, 5, 11, 1, 18]],
    "fewer rows than experts": [[19, 0], [0, 7], [7, 19], [3, 0]],
    "an expert with several tiles of rows": [[2, 3 + token % 17] for token in range(35)],
    "one expert twice for a token": [[5, 5], [5, 1]],
}


@pytest.fixture(autouse=True)
def _has_the_kernel(request):
    if "target" in request.fixturenames:
        target = request.getfixturevalue("target")
        require_kernels(OP, target.device)
        if target.backend == "npu":
            pytest.skip("one kernel serves every size")


def inputs(ids, device, dtype=torch.bfloat16, hidden=136, width=40):
    make, ids = maker(device, dtype), torch.tensor(ids, device=device)
    weights = make(20, 2 * width, hidden) / hidden**0.5, make(20, hidden, width) / width**0.5
    return [make(len(ids), hidden), make(*ids.shape).sigmoid(), *weights, ids]


def kernels_that_ran():
    return {kernel.name for kernel in accel.status().kernels if kernel.calls}


@pytest.mark.parametrize(
    "ids", [pytest.param(ids, id=name, marks=[slow_in_triton] * (len(ids) > 4)) for name, ids in CHOICES.items()]
)
@pytest.mark.parametrize("dtype", [on_demand(t, unless=t == torch.bfloat16) for t in FLOATS], ids=str)
def test_is_no_worse_than_stock_and_repeats(target, ids, dtype):
    args = inputs(ids, target.device, dtype)
    compare(OP, FUNCTIONS["experts"], args, backward=False)
    assert torch.equal(FUNCTIONS["experts"](*args), FUNCTIONS["experts"](*args))
    assert (kernels_that_ran(), fallbacks()) == ({"decode_experts"}, set())


@slow_in_triton
def test_rounds_as_the_training_forward_does(target):
    """Otherwise a rollout's log-probs stray further from the trainer's than they do in stock."""
    args = inputs(CHOICES["fewer rows than experts"], target.device)
    decoded, trained = (FUNCTIONS["experts"](*OP.needing_gradients(args, is_trained)) for is_trained in (False, True))
    assert kernels_that_ran() == {"decode_experts", "grouped_experts"}
    assert (decoded == trained).float().mean() > 0.97  # their matmuls sum in different orders


@slow_in_triton
@pytest.mark.parametrize("layout", ["transposed weights", "fp32 topk_weights", "strided"])
def test_other_layouts(target, layout):
    x, topk_weights, gate_up, down, ids = inputs(CHOICES["fewer rows than experts"], target.device)
    if layout == "transposed weights":
        gate_up, down = gate_up.mT.contiguous().mT, down.mT.contiguous().mT
    elif layout == "strided":
        x, topk_weights, ids = (t.T.contiguous().T for t in (x, topk_weights, ids))
    else:
        topk_weights = topk_weights.float() / 3
    compare(OP, FUNCTIONS["experts"], (x, topk_weights, gate_up, down, ids), backward=False)
    is_grouped = (target.backend, layout) == ("cpu", "transposed weights")
    assert (kernels_that_ran(), fallbacks()) == ({"grouped_experts" if is_grouped else "decode_experts"}, set())


def test_nan_stays_in_its_token_and_idle_experts_are_not_read(target):
    x, _, gate_up, down, _ = args = inputs(CHOICES["fewer rows than experts"], target.device)
    expected = FUNCTIONS["experts"](*args)
    x[0], gate_up[1], down[1] = torch.nan, torch.nan, torch.nan
    result = FUNCTIONS["experts"](*args)
    assert result[0].isnan().all()
    assert torch.equal(result[1:], expected[1:])


@pytest.mark.parametrize("unknown", [-1, 20])
def test_an_id_of_no_expert_reads_no_memory(target, unknown):
    args = inputs([[3, unknown]], target.device)
    if target.backend == "cpu":
        with pytest.raises(IndexError):
            FUNCTIONS["experts"](*args)
    else:  # a GPU cannot raise without a host-device sync
        x, topk_weights, gate_up, down, ids = args
        assert_close(FUNCTIONS["experts"](*args), OP.reference(x, topk_weights[:, :1], gate_up, down, ids[:, :1]), 1e-2)


@slow_in_triton
@pytest.mark.parametrize(("tokens", "trained"), [(161, False), (2, True)], ids=["prefill", "training"])
def test_the_grouped_kernel_keeps_the_rest(target, tokens, trained):
    FUNCTIONS["experts"](*OP.needing_gradients(inputs([[0, 1]] * tokens, target.device), trained))
    assert (kernels_that_ran(), fallbacks()) == ({"grouped_experts"}, set())


def test_the_cpus_result_does_not_depend_on_the_threads():
    args, results = inputs(CHOICES["an expert with several tiles of rows"], "cpu", hidden=520), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(FUNCTIONS["experts"](*args))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert kernels_that_ran() == {"decode_experts"}


@pytest.mark.parametrize(
    ("arch", "dtype", "transposed"),
    [
        on_demand(arch, dtype, transposed, unless=(arch, dtype, transposed) == (90, torch.bfloat16, False))
        for arch in (80, 86, 89, 90, 100, 120)
        for dtype, transposed in [*((t, False) for t in FLOATS), (torch.bfloat16, True)]
    ],
    ids=str,
)
def test_compiled_for_a_gpu(arch, dtype, transposed):
    pytest.importorskip("triton", "3.6")
    from accel.backends.cuda import experts_decode, routing_weights
    from rigs.triton_compiler import compiling_for, inspect

    # The first-use check's sizes, and then those of released models.
    sizes = [(49, 8, 25, 32), (1, 8, 128, 768), (8, 8, 128, 768), (128, 8, 128, 768), (32, 10, 256, 512)]
    with compiling_for(arch) as compiled:
        for tokens, k, experts, width in sizes:
            gate_up, down = (
                torch.empty(experts, b, a, dtype=dtype).mT if transposed else torch.empty(experts, a, b, dtype=dtype)
                for a, b in [(2 * width, 2048), (2048, width)]
            )
            x, ids = torch.empty(tokens, 2048, dtype=dtype), torch.empty(tokens, k, dtype=torch.int64)
            weights = routing_weights.KERNEL.forward(torch.empty(tokens, 8), x).new_empty(tokens, k)
            experts_decode.KERNEL.forward(x, weights, gate_up, down, ids)
    assert compiled == compiled[:4] * len(sizes), "the binaries that were checked serve every step"
    assert min(each.call[0][0] for each in compiled[5:7]) >= 132, "one token leaves no SM of an H100 idle"
    assert max(each.shared_bytes for each in compiled) <= 99 << 10
    binaries = list(map(inspect, compiled[:4]))
    assert max(each.spilled_bytes for each in binaries) <= 8  # ptxas keeps two words on the stack for some GPUs
    assert [each.prefetch_bits for each in binaries[1:3]] == [{128}] * 2, "weights are loaded ahead, at full width"
