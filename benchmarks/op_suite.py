"""Each op on its own, at a model's widths."""

import copy
import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel._api._machine import dtype_name
from accel._dispatch._route import functions
from accel._dispatch._select import is_offered, why_no_gain
from accel._models._released import Description, has_experts
from accel._registry._op import OPS, Args, Op, Widths, as_tuple
from accel._support._log import Unavailable
from accel._support._runtime import synchronize
from accel.benchmarks import peers
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.race import Turn, sample

BEYOND_CACHES = 256 << 20  # bytes
_MOST_COPIES = 256  # of the inputs; too few for the smallest, which stay in the cache as they do in a model
_SECONDS_PER_TURN = 0.02
_CALLS_QUEUED = 10
_ATTENTIONS = ("attention", "varlen_attention", "prefix_attention")
_MOST_DECODED_ROWS = 32
_CYCLES_PER_SECOND = 2e9  # of a GPU, at most


def cases(
    models: Sequence[Description], tokens: Sequence[int], device: torch.device, dtype: torch.dtype
) -> Iterator["OpCase"]:
    for op in OPS.values():
        if op.optional and not is_offered(op.name, device):
            continue
        if device.type == "cpu" and op.name in _ATTENTIONS and dtype != torch.bfloat16:
            continue  # the CPU's kernels are for bf16 alone
        shapes = {label: widths for widths in map(_widths, models) for label in op.workloads(widths)}
        for (label, widths), count, backward in itertools.product(shapes.items(), tokens, (False, True)):
            case = OpCase(op.name, label, widths, count, backward, device, dtype)
            if _occurs(op, count, backward) and not _is_a_matmul_left_to_stock(case):
                yield case


def _occurs(op: Op, tokens: int, backward: bool) -> bool:
    if backward:
        return bool(op.differentiable) and tokens > 1  # nobody trains on one token
    if op.name == "decode_attention":
        return tokens > 1  # these are the cache's, which holds a prompt
    if op.name in ("dropout_mask", "lora_down", "lora_down_grad"):
        return tokens > 1  # these are for training
    return op.name != "linear_qkv" or tokens <= _MOST_DECODED_ROWS


def _is_a_matmul_left_to_stock(case: "OpCase") -> bool:
    """As most are on a CPU with bf16 instructions. Timing the baselines alone would take long, and show nothing."""
    if case.op != "linear":
        return False
    make = functools.partial(torch.empty, dtype=case.dtype, device="meta")
    op = OPS[case.op]
    return bool(why_no_gain(op, case.device, op.workloads(case.widths)[case.shape](make, case.tokens)))


def _widths(model: Description) -> Widths:
    text, vision = model["text_config"], model["vision_config"]
    return Widths(
        hidden=text["hidden_size"],
        mlp=text["moe_intermediate_size" if has_experts(model) else "intermediate_size"],
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head=text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"],
        vision_heads=vision["num_heads"],
        vision_head=vision["hidden_size"] // vision["num_heads"],
    )


@dataclass(frozen=True)
class OpCase:
    op: str
    shape: str
    widths: Widths
    tokens: int
    backward: bool
    device: torch.device
    dtype: torch.dtype
    suite = "ops"

    @property
    def name(self) -> str:
        return f"{self.op} {'forward + backward' if self.backward else 'forward'}"

    @property
    def size(self) -> str:
        return f"{self.tokens} x {self.shape}, {dtype_name(self.dtype)}"

    @property
    def contenders(self) -> list[str]:
        """`copy` is the yardstick: it measures the device's bandwidth in the same rounds."""
        pytorch = ["pytorch"] if self.op in peers.PYTORCH_OPS else []
        verl = ["verl"] if self.device.type == "npu" else []
        yardstick = ["copy"] if self.tokens > 1 else []
        compiled = [] if OPS[self.op].random else ["compiled"]  # which would draw other numbers
        return ["stock", *pytorch, *compiled, "liger", *verl, "accel", *yardstick]

    def warm_up(self, contender: str) -> Turn:
        bench = _bench(self)
        if contender == "copy":
            return Turn(metrics={"bytes": 2 * BEYOND_CACHES})
        needs_its_kernel = contender == "accel" and not bench.op.built_from  # or those of its parts would serve
        with accel_at_work(contender) as evidence:
            if needs_its_kernel and (reason := why_no_gain(bench.op, self.device, bench.inputs[0][0])):
                raise Unavailable(f"left to stock, since a kernel would gain nothing ({reason})")
            # On a copy, since some baselines write to their inputs.
            inputs = copy.deepcopy(bench.inputs[0])
            # The others are held to stock's answers in fp32: in bf16, some of its own sums are 5% off.
            if contender == "stock":
                inputs = tree_map_only(Tensor, _wide, inputs)
            torch.manual_seed(0)  # for an op that is random
            answers = sample(*bench.step(contender)(inputs))
        metrics: dict[str, float] = {"bytes": bench.bytes, "in_cache": int(bench.in_cache)}
        return Turn(metrics=metrics, note=evidence.note, answers=answers)

    def turn(self, contender: str) -> Turn:
        return _bench(self).turn(contender)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


class _Bench:
    """A case's inputs and functions, in the worker."""

    def __init__(self, case: OpCase) -> None:
        self.case, self.op = case, OPS[case.op]
        _set_up_process(case.device)
        torch.compiler.reset()
        torch.manual_seed(0)
        make = functools.partial(torch.randn, dtype=case.dtype, device=case.device)
        args = self.op.workloads(case.widths)[case.shape](make, case.tokens)
        results = as_tuple(self.op.reference(*args))
        grad_outputs = [torch.randn_like(t) for t in results if case.backward]
        self.bytes = self.op.bytes_moved(args, results, backward=case.backward)
        args = self.op.needing_gradients(args, case.backward)
        footprint = self.op.bytes_moved(args, results, backward=False) * (2 if case.backward else 1)
        copies = math.ceil(BEYOND_CACHES / footprint)
        self.in_cache = copies > _MOST_COPIES
        self.inputs = [
            (args, grad_outputs),
            *(copy.deepcopy((args, grad_outputs)) for _ in range(0 if self.in_cache else copies - 1)),
        ]
        # Results are kept for a while too, or the allocator would hand out one cached block again and again.
        self._outputs: list[Any] = [None] * len(self.inputs)
        self._slots = itertools.cycle(range(len(self.inputs)))
        self._steps: dict[str, Callable[[Any], Args]] = {}
        self._calls_per_turn: dict[str, int] = {}

    def step(self, contender: str) -> Callable[[Any], Args]:
        if contender not in self._steps:
            self._steps[contender] = self._copy() if contender == "copy" else self._both_ways(self._function(contender))
        return self._steps[contender]

    def _function(self, contender: str) -> Any:
        if contender == "compiled":
            return torch.compile(self.op.reference, dynamic=False, fullgraph=True)
        if contender in ("liger", "verl"):
            return (peers.liger_op if contender == "liger" else peers.verl_op)(self.op.name)
        return {
            "stock": peers.stock_op(self.op.name),
            "pytorch": peers.PYTORCH_OPS.get(self.op.name),
            "accel": functions[self.op.name],
        }[contender]

    def _both_ways(self, function: Callable[..., Any]) -> Callable[[Any], Args]:
        def step(inputs: tuple[Args, list[Tensor]]) -> Args:
            args, grad_outputs = inputs
            result = function(*args)
            results = (result,) if isinstance(result, Tensor) else result
            if grad_outputs:
                return *results, *torch.autograd.grad(results, self.op.leaves(args), grad_outputs)
            return tuple(results)

        return step

    def _copy(self) -> Callable[[Any], Args]:
        source, target = _copy_buffers(self.case.device)
        return lambda _: (target.copy_(source),)

    def turn(self, contender: str) -> Turn:
        if contender not in self._calls_per_turn:
            self._time(contender, len(self.inputs) + 1)  # until the allocator has all the memory that it will need
            # Few enough for a device's launch queue, so that the host's time is not the device's.
            self._calls_per_turn[contender] = min(200, math.ceil(_SECONDS_PER_TURN / self._time(contender, 1)[1]))
        host_seconds, seconds = self._time(contender, self._calls_per_turn[contender])
        metrics = {"host_seconds": host_seconds}
        if self.case.device.type == "cuda":
            metrics["device_seconds"] = self._device_time(contender, host_seconds)
        return Turn(seconds, {name: float(f"{value:.4g}") for name, value in metrics.items()})

    def _device_time(self, contender: str, host_seconds: float) -> float:
        """The GPU idles until all calls are issued, so that it never waits for the host, as in a large model's step."""
        step, slots = self.step(contender), list(itertools.islice(self._slots, _CALLS_QUEUED))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(2 * host_seconds * len(slots) * _CYCLES_PER_SECOND))
        start.record()
        for slot in slots:
            self._outputs[slot] = step(self.inputs[slot])
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(slots)

    def _time(self, contender: str, calls: int) -> tuple[float, float]:
        step, inputs, outputs = self.step(contender), self.inputs, self._outputs
        slots = list(itertools.islice(self._slots, calls))
        synchronize(self.case.device)
        start = time.perf_counter()
        for slot in slots:
            outputs[slot] = step(inputs[slot])
        issued = time.perf_counter()
        synchronize(self.case.device)
        return (issued - start) / calls, (time.perf_counter() - start) / calls


_current: dict[OpCase, _Bench] = {}


def _bench(case: OpCase) -> _Bench:
    if case not in _current:
        _current.clear()  # before the next one's memory is needed
        _current[case] = _Bench(case)
    return _current[case]


@functools.cache
def _copy_buffers(device: torch.device) -> tuple[Tensor, ...]:
    return torch.ones(2, BEYOND_CACHES // 4, dtype=torch.float32, device=device).unbind()


@functools.cache
def _set_up_process(device: torch.device) -> None:
    torch.get_device_module(device).set_device(device)
    # glibc returns large blocks to the system at once, and page faults would be what is timed.
    if device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, most_mappings = -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)
