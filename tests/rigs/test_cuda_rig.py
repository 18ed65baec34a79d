"""The CUDA rig gives right values, and refuses what CUDA refuses. On a GPU the same tests check CUDA itself."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel._dispatch._accuracy import full_fp32, relative_error
from helpers import assert_close, run_python

pytestmark = pytest.mark.rig("cuda")
CUDA = torch.device("cuda")


def test_it_calls_itself_a_stand_in(driver):
    assert "stand-in" in torch.cuda.get_device_name()


WORK = {
    "convolution": lambda x, w: functional.conv3d(x, w),
    "matmul": lambda x, w: x.flatten(1) @ w.flatten(1).T,
    "a result whose size is read by the host": lambda x, w: x[x > 0].sort().values.cumsum(0),
    "in place, after other operators": lambda x, w: x.clone().index_put_((x > 0,), w.sum(), accumulate=True),
    "an int32 index": lambda x, w: x.flatten(1).index_select(0, (torch.arange(20, device=x.device) % 2).int()),
    "a kernel that PyTorch compiles": lambda x, w: x.abs().lgamma(),
    "layer norm": lambda x, w: functional.layer_norm(x, x.shape[1:], w[0], w[1]),
    "rms norm": lambda x, w: functional.rms_norm(x, x.shape[1:], w[0]),
    "softmax": lambda x, w: (x * w[:2]).softmax(-1) * x.log_softmax(1),
}


@pytest.mark.parametrize("work", WORK.values(), ids=list(WORK))
def test_values_and_gradients_are_the_cpus(work):
    def run(device):
        inputs = [t.to(device).requires_grad_() for t in given]
        result = work(*inputs)
        gradients = torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)
        return [t.detach().cpu() for t in (result, *gradients)]

    torch.manual_seed(0)
    given = torch.randn(2, 3, 2, 4, 4), torch.randn(8, 3, 2, 4, 4)
    with full_fp32(CUDA):
        assert_close(run("cuda"), run("cpu"))


def test_cudnn_takes_tf32_by_default(driver):
    x, w = torch.randn(2, 3, 2, 4, 4), torch.randn(8, 3, 2, 4, 4)
    error = relative_error(functional.conv3d(x.cuda(), w.cuda()).cpu(), functional.conv3d(x, w))
    assert (1e-4 < error < 1e-3) == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention(backend):
    def gradients(*inputs):
        out = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return [t.float() for t in torch.autograd.grad(out.square().sum(), given)]

    if backend != "EFFICIENT_ATTENTION" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("it needs Ampere")
    given = [torch.randn(2, 4, 9, 64).half().requires_grad_() for _ in range(3)]
    expected = gradients(*(t.float() for t in given))
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert_close(gradients(*(t.cuda() for t in given)), expected, 2e-3)


@pytest.mark.filterwarnings("ignore:nvml")
def test_pytorchs_own_checks_run():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.ones(2, 2, device="cuda").long() @ torch.ones(2, 2, device="cuda").long()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**38, device="cuda")


@pytest.fixture
def kernels():
    from rigs import triton_samples

    return triton_samples


def test_triton_kernels_round_as_pytorch_does(kernels):
    x, out = torch.randn(256, device="cuda"), torch.empty(256, dtype=torch.bfloat16, device="cuda")
    kernels.square_in_bf16[(1,)](x, out, 256)
    assert torch.equal(out, x.bfloat16() * x.bfloat16())
    assert not torch.equal(out, x.bfloat16())


def test_a_binary_is_refused_an_address_that_it_was_not_compiled_for(driver, kernels, capsys):
    x = torch.ones(16, device="cuda")
    binary = kernels.copy_eight[(1,)](x, x[8:], 8)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        binary[1, 1, 1](x[1:], x[8:], 8)
    assert "source_ptr was compiled as a multiple of 16" in capsys.readouterr().err


def test_a_replay_runs_both_kinds_of_kernel_and_draws_anew(kernels):
    x, copy, graph = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    kernels.copy_eight[(1,)](x, x.clone(), 8)
    with torch.cuda.graph(graph):
        x *= 2
        kernels.copy_eight[(1,)](x, copy, 8)
        noise = torch.rand(4, device="cuda")
    assert (x[0], copy[0]) == (1, 0), "a capture computes nothing"
    torch.manual_seed(0)
    drawn = []
    for _ in range(2):
        graph.replay()
        drawn.append(noise.tolist())
    assert copy.tolist() == [4] * 8
    torch.manual_seed(0)
    assert drawn == [torch.rand(4, device="cuda").tolist() for _ in range(2)]
    assert drawn[0] != drawn[1]


@contextlib.contextmanager
def capturing(mode="global"):
    """By the runtime itself, since PyTorch does not recover from a capture that the driver breaks off."""
    runtime, stream, graph = ctypes.CDLL(None), torch.cuda.Stream(), ctypes.c_void_p()
    handle, outcome = ctypes.c_void_p(stream.cuda_stream), []
    assert runtime.cudaStreamBeginCapture(handle, ["global", "thread_local", "relaxed"].index(mode)) == 0
    try:
        with torch.cuda.stream(stream):
            yield outcome
    finally:
        outcome.append(runtime.cudaStreamEndCapture(handle, ctypes.byref(graph)))
        runtime.cudaGetLastError()


SUCCESS, INVALIDATED, UNJOINED = 0, 901, 904  # what ends a capture


def wait_for_the_stream(earlier):
    torch.cuda.current_stream().synchronize()


def wait_for_the_device(earlier):
    torch.cuda.synchronize()


def query_a_captured_event(earlier):
    torch.cuda.current_stream().record_event().query()


def wait_for_an_event_from_outside(earlier):
    torch.cuda.current_stream().wait_event(earlier)


def draw_in_the_default_stream(earlier):
    torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())


@pytest.mark.parametrize(
    "forbidden",
    [
        wait_for_the_stream,
        wait_for_the_device,
        query_a_captured_event,
        wait_for_an_event_from_outside,
        draw_in_the_default_stream,
    ],
)
def test_what_invalidates_a_capture_in_any_mode(forbidden):
    earlier = torch.cuda.current_stream().record_event()
    with capturing("relaxed") as outcome, pytest.raises(RuntimeError, match="captur"):
        forbidden(earlier)
    assert outcome == [INVALIDATED]


@pytest.mark.parametrize(
    ("mode", "other_thread", "expected"),
    [
        ("global", False, INVALIDATED),
        ("global", True, INVALIDATED),
        ("thread_local", False, INVALIDATED),
        ("thread_local", True, SUCCESS),
        ("relaxed", False, SUCCESS),
    ],
)
def test_the_mode_says_who_may_make_an_unsafe_call(mode, other_thread, expected):
    def pin_memory():
        torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)

    memory = torch.empty(4096)
    with capturing(mode) as outcome, ThreadPoolExecutor() as pool:
        pool.submit(pin_memory).result() if other_thread else pin_memory()
    assert outcome == [expected]
    if expected == SUCCESS:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


@pytest.mark.parametrize("joined", [True, False])
def test_a_forked_stream_has_to_join(joined):
    x, fork = torch.ones(1, device="cuda"), torch.cuda.Stream()
    with capturing() as outcome:
        origin = torch.cuda.current_stream()
        fork.wait_stream(origin)
        with torch.cuda.stream(fork):
            x += 1
        if joined:
            origin.wait_stream(fork)
    assert outcome == [SUCCESS if joined else UNJOINED]


@pytest.mark.parametrize("lagging", ["default", "side"])
def test_a_missing_wait_shows(driver, lagging):
    x, streams = torch.zeros(3, device="cuda"), [torch.cuda.current_stream(), torch.cuda.Stream()]
    writer, reader = streams if lagging == "default" else streams[::-1]
    with driver.lagging(lagging):
        with torch.cuda.stream(writer):
            x += 1
        with torch.cuda.stream(reader):
            assert x.sum() == 0
            reader.wait_stream(writer)
            assert x.sum() == 3


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_random123s_known_answers(driver, counter, key, answer):
    from rigs.cuda.dropout import philox

    counter, key, answer = ([int(word, 16) for word in words.split()] for words in (counter, key, answer))
    assert philox(counter, key).tolist() == answer


@pytest.mark.parametrize(
    ("dtype", "count", "vector"), [(torch.float32, 64, 4), (torch.half, 64, 8), (torch.half, 63, 1)]
)
def test_each_thread_of_dropout_takes_a_vector_of_elements(dtype, count, vector):
    """The first number of each thread's subsequence is the same in every kernel."""

    def mask(dtype, count):
        torch.manual_seed(0)
        return torch.native_dropout(torch.ones(count, dtype=dtype, device="cuda"), 0.5, True)[1]

    firsts = mask(dtype, count)[::vector]
    assert torch.equal(firsts, mask(torch.float32, 255)[: len(firsts)])


def test_a_dry_run_has_the_allocators_peak_and_computes_only_what_is_small(driver):
    code = """
        import resource, torch
        x = torch.ones(2**33, device="cuda") + 1
        print(torch.cuda.max_memory_allocated() >> 30, torch.arange(5, device="cuda").sum().item())
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**23)
    """
    assert run_python(code, RIG_DRY=1)[0].split() == ["64", "10", "True"]
