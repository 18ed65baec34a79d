"""One step under the device's own profiler, and where its time went."""

import collections
import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accel._api import _machine as machine
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel._support._text import printable, table
from accel.benchmarks.runner.implementation import Implementation, implementation_named
from accel.benchmarks.runner.plan import BenchmarkPlan
from accel.benchmarks.runner.result_file import STOCK
from accel.benchmarks.runner.run import groups_of, workers_of
from accel.benchmarks.runner.suite import Suite, all_suites
from accel.benchmarks.runner.worker import Failed

Times = collections.Counter[str]  # microseconds by kernel or operator

# The first match wins, since attention kernels have matmuls in their names.
_KINDS = {
    "attention": r"attention|attn|flash|fmha|sdpa",
    "fused norm, SwiGLU and rotary": r"rms_?norm|add_?layer_?norm|^norm_(for|back)ward|swi_?glu|rotary|_rope",
    "matmul": r"gemm|gemv|matmul|nvjet|cutlass|conv(olution|3d)|::(add|b|_grouped_)?mm"
    r"|accel(_|::)(linear|(grouped_)?experts)",
    "loss": r"cross_?entropy|log_?softmax|nll_?loss",
    "copies and casts": r"copy|memcpy|cast|transpose|transdata|concat|::cat|CatArray",
}


def profile(plan: BenchmarkPlan, suites: list[Suite], folder: Path) -> bool:
    """Prints each summary, or the reason for its absence. Returns whether any is absent."""
    traceable = [suite for suite in all_suites().values() if suite.traced_step]
    if any(suite not in traceable for suite in suites):
        raise Unavailable(f"--profile works only with the {' or '.join(suite.name for suite in traceable)} suite")
    implementations = list(map(implementation_named, plan.options.baselines or [STOCK, "accel"]))
    if others := [each.name for each in implementations if not each.is_traceable]:
        raise Unavailable(f"--profile cannot trace {others[0]}. Remove it from --baselines")
    if machine.is_stand_in(plan.device):
        raise Unavailable(f"{plan.device} is only a stand-in for a real card, so it has no times to profile")
    failed = False
    for suite, cases in groups_of(suites or traceable, plan):
        print(printable(f"{cases[0].size}, on {machine.device_name(plan.device)}"), end="\n\n", flush=True)
        seconds = plan.options.time_limit or suite.time_limit
        for implementation in implementations:
            with workers_of(suite) as worker_for:
                for case in cases:
                    try:
                        if reason := implementation.why_absent(plan.device.type):
                            raise Failed(reason)
                        arguments = suite.traced_step, case, implementation, folder
                        text = worker_for(implementation).call(_trace, *arguments, seconds=seconds)
                    except (Failed, TimeoutError) as error:
                        text = f"{case.name}, {implementation.name}: {str(error) or 'the time limit ran out'}"
                        failed = True
                    print(printable(text, keep="\n"), end="\n\n", flush=True)
    return failed


def _trace(traced_step: Callable[..., Any], case: Any, implementation: Implementation, folder: Path) -> str:
    """Writes the trace into `folder`, and returns the summary. Decoding includes the prefill before it."""
    trace = folder / str(case.subject.tokens) / f"{case.name}-{implementation.name}".lower().replace(" ", "-")
    trace.parent.mkdir(parents=True, exist_ok=True)
    with traced_step(case, implementation) as step:
        step()
        times, trace = (_on_npu if case.device.type == "npu" else _on_cuda_or_cpu)(step, case.device, trace)
    return summary(f"{case.name}, {implementation.name} (trace: {trace})", times)


def summary(title: str, times: Times) -> str:
    if not times.total():
        raise Unavailable("the profiler recorded no kernel")
    kinds: Times = collections.Counter()
    for name, spent in times.items():
        kinds[next((kind for kind, names in _KINDS.items() if re.search(names, name, re.IGNORECASE)), "other")] += spent

    def rows(entries: list[tuple[str, int]], indent: str = "") -> list[tuple[str, ...]]:
        return [
            (f"{spent / times.total():6.1%}", f"{spent / 1e3:9.1f} ms", indent + name[:80]) for name, spent in entries
        ]

    return table(
        title,
        [
            *rows(kinds.most_common()),
            ("", "", "the kernels that took the most time:"),
            *rows(times.most_common(6), "  "),
        ],
    )


def _on_cuda_or_cpu(step: Callable[[], Any], device: torch.device, trace: Path) -> tuple[Times, Path]:
    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities) as recording:
        step()
    recording.export_chrome_trace(str(trace.with_suffix(".json")))
    times: Times = collections.Counter()
    for event in recording.key_averages():
        if device.type == "cpu":
            times[event.key] += round(event.self_cpu_time_total)
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            times[event.key] += round(event.self_device_time_total)
    return times, trace.with_suffix(".json")


def _on_npu(step: Callable[[], Any], device: torch.device, trace: Path) -> tuple[Times, Path]:
    profiler = require("torch_npu").profiler
    earlier = set(trace.rglob("kernel_details.csv"))
    activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU]
    with profiler.profile(activities=activities, on_trace_ready=profiler.tensorboard_trace_handler(str(trace))):
        step()
    return ascend_times(set(trace.rglob("kernel_details.csv")) - earlier), trace


def ascend_times(files: set[Path]) -> Times:
    times: Times = collections.Counter()
    for file in files:
        for kernel in csv.DictReader(file.read_text().splitlines()):
            # At the profiler's default level, the type is absent or N/A.
            name = kernel.get("Type", "N/A")
            times[kernel["Name"] if name == "N/A" else name] += round(float(kernel["Duration(us)"]))
    return times
