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
from accel._dispatch._select import is_offered, why_no_gain
from accel._models._released import RELEASED, Description, has_experts
from accel._registry._op import OPS, Args, Op, Widths, as_tuple
from accel._support._log import Unavailable
from accel._support._runtime import synchronize
from accel.benchmarks.implementations.copy import BEYOND_CACHES, new_copy
from accel.benchmarks.runner import BenchmarkPlan, Implementation, Suite, Turn, accel_at_work, sample
from accel.benchmarks.runner.columns import TIMES, bandwidth, duration, metric
from accel.benchmarks.runner.resident_model import kept
from accel.benchmarks.runner.subject import describe

Step = Callable[[Any], Args]  # takes one copy of the inputs
_ALL_TOKENS = [1, 16, 256, 4096, 32768]
_MOST_COPIES = 256  # of the inputs; too few for the smallest, which stay in the cache as they do in a model
_SECONDS_PER_TURN = 0.02
_CALLS_QUEUED = 10
_ATTENTIONS = ("attention", "varlen_attention", "prefix_attention")
_MOST_DECODED_ROWS = 32
_NOT_ON_EVERY_BACKEND = ("digest", "conv_step", "delta_rule_step")  # where their reference runs
_LONGEST_SHARED_PROMPT = 4096  # the reference copies it for each row
_CYCLES_PER_SECOND = 2e9  # of a GPU, at most
_copy_step = functools.cache(new_copy)


def _planned_cases(plan: BenchmarkPlan) -> Iterator["OpCase"]:
    options = plan.options
    names = list(RELEASED) if options.full and not options.model else [options.model or plan.usual_model]
    tokens = options.tokens or (_ALL_TOKENS if options.full else [1, 4096])
    return cases(list(map(describe, names)), tokens, plan.device, plan.dtype)


def cases(
    models: Sequence[Description], tokens: Sequence[int], device: torch.device, dtype: torch.dtype
) -> Iterator["OpCase"]:
    for op in OPS.values():
        if (op.optional or op.name in _NOT_ON_EVERY_BACKEND) and not is_offered(op.name, device):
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
    if op.name == "shared_decode_attention":
        return 1 < tokens <= _LONGEST_SHARED_PROMPT
    if op.name in ("conv_step", "delta_rule_step"):
        return tokens == 1  # their workloads have their own counts
    if op.name in ("dropout_mask", "lora_down", "lora_down_grad"):
        return tokens > 1  # these are for training
    return not op.name.startswith(("linear_qkv", "lora_add")) or tokens <= _MOST_DECODED_ROWS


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

    @property
    def name(self) -> str:
        return f"{self.op} {'forward + backward' if self.backward else 'forward'}"

    @property
    def size(self) -> str:
        return f"{self.tokens} x {self.shape}, {dtype_name(self.dtype)}"

    @property
    def implementations(self) -> list[str]:
        # Compiled, a random op would draw other numbers. Dynamo cannot trace how a digest reads a tensor's bytes.
        compiled = [] if OPS[self.op].random or self.op == "digest" else ["compiled"]
        yardstick = ["copy"] if self.tokens > 1 else []
        return ["stock", *compiled, "liger", "accel", *yardstick]

    def warm_up(self, implementation: Implementation) -> Turn:
        bench = kept(_Bench, self)
        needs_its_kernel = implementation.is_accel and not bench.op.built_from  # or those of its parts would serve
        with accel_at_work(implementation) as evidence:
            if needs_its_kernel and (reason := why_no_gain(bench.op, self.device, bench.inputs[0][0])):
                raise Unavailable(f"it falls back to stock, since a kernel would be no faster ({reason})")
            # On a copy, since some baselines write to their inputs.
            inputs = copy.deepcopy(bench.inputs[0])
            # The others are held to stock's answers in fp32: in bf16, some of its own sums are 5% off.
            if implementation.is_reference:
                inputs = tree_map_only(Tensor, _wide, inputs)
            torch.manual_seed(0)  # for an op that is random
            answers = sample(*bench.step(implementation)(inputs))
        return Turn(None, {"bytes": bench.bytes, "in_cache": int(bench.in_cache)}, evidence.note, answers)

    def turn(self, implementation: Implementation) -> Turn:
        bench = kept(_Bench, self)
        return bench.turn(bench.step(implementation))

    def time_a_copy(self) -> Turn:
        return kept(_Bench, self).turn(_copy_step(self.device))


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
        self.step = functools.cache(self._new_step)
        self._calls_per_turn: dict[Step, int] = {}

    def _new_step(self, implementation: Implementation) -> Step:
        function = implementation.op(self.op.name)

        def step(inputs: tuple[Args, list[Tensor]]) -> Args:
            args, grad_outputs = inputs
            result = function(*args)
            results = (result,) if isinstance(result, Tensor) else result
            if grad_outputs:
                return *results, *torch.autograd.grad(results, self.op.leaves(args), grad_outputs)
            return tuple(results)

        return step

    def turn(self, step: Step) -> Turn:
        if step not in self._calls_per_turn:
            self._time(step, len(self.inputs) + 1)  # until the allocator has all the memory that it will need
            # Few enough for a device's launch queue, so that the host's time is not the device's.
            self._calls_per_turn[step] = min(200, math.ceil(_SECONDS_PER_TURN / self._time(step, 1)[1]))
        host_seconds, seconds = self._time(step, self._calls_per_turn[step])
        metrics = {"host_seconds": host_seconds}
        if self.case.device.type == "cuda":
            metrics["device_seconds"] = self._device_time(step, host_seconds)
        return Turn(seconds, {name: float(f"{value:.4g}") for name, value in metrics.items()})

    def _device_time(self, step: Step, host_seconds: float) -> float:
        """The GPU idles until all calls are issued, so that it never waits for the host, as in a large model's step."""
        slots = list(itertools.islice(self._slots, _CALLS_QUEUED))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(2 * host_seconds * len(slots) * _CYCLES_PER_SECOND))
        start.record()
        for slot in slots:
            self._outputs[slot] = step(self.inputs[slot])
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(slots)

    def _time(self, step: Step, calls: int) -> tuple[float, float]:
        inputs, outputs = self.inputs, self._outputs
        slots = list(itertools.islice(self._slots, calls))
        synchronize(self.case.device)
        start = time.perf_counter()
        for slot in slots:
            outputs[slot] = step(inputs[slot])
        issued = time.perf_counter()
        synchronize(self.case.device)
        return (issued - start) / calls, (time.perf_counter() - start) / calls


@functools.cache
def _set_up_process(device: torch.device) -> None:
    torch.get_device_module(device).set_device(device)
    # glibc returns large blocks to the system at once, and page faults would be what is timed.
    if device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, most_mappings = -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mappings, 0)


SUITE = Suite(
    "ops",
    "Time each op on its own.",
    _planned_cases,
    title="Single ops, measured",
    columns=TIMES | {"bandwidth": bandwidth, "host time": metric("host_seconds", duration)},
    legend={"host time": "The time that the host needs to launch the op. On a CPU, that includes the work itself."},
    in_one_table=True,
    order=10,
    is_default=True,
    rounds=15,
    rounds_on_a_cpu=7,
    tolerance_in_half_precision=0.02,
    worker_key=lambda case: None,
    in_one_process=True,
    import_ahead=None,
)
