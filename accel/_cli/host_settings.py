"""Advice on the variables that decide how fast the host feeds a device. docs/guides/ascend.md has the sources."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Note(NamedTuple):
    kind: str  # conflict, unknown or advice
    variable: str
    text: str


_CHOICES = {
    "TASK_QUEUE_ENABLE": ["0", "1", "2"],
    "HCCL_OP_EXPANSION_MODE": ["AI_CPU", "AIV", "AIV_ONLY", "CCU_SCHED", "HOST", "HOST_TS"],
}


def review(environment: Mapping[str, str], device_types: set[str]) -> list[Note]:
    """Conflicts are flagged on any host, since a login node often sets up the job; advice suits the devices."""
    settings = {name: value.strip() for name, value in environment.items() if value.strip()}
    return [*_conflicts(settings), *(Note("advice", *note) for note in _advice(settings, device_types))]


def _options(text: str) -> dict[str, str]:
    pairs = (item.partition(":") for item in text.replace(" ", "").split(","))
    return {name: value for name, _, value in pairs}


def _conflicts(settings: dict[str, str]) -> Iterator[Note]:
    for variable, choices in _CHOICES.items():
        if settings.get(variable, choices[0]) not in choices:
            yield Note("unknown", variable, f"its value {settings[variable]!r} is not one of {', '.join(choices)}")
    if settings.get("ASCEND_LAUNCH_BLOCKING") == "1" and settings.get("TASK_QUEUE_ENABLE") in ("1", "2"):
        yield Note("conflict", "TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING=1 turns the task queue off")
    allocator = _options(settings.get("PYTORCH_NPU_ALLOC_CONF", ""))
    for option in ("max_split_size_mb", "garbage_collection_threshold"):
        if option in allocator and allocator.get("expandable_segments") == "True":
            yield Note("conflict", "PYTORCH_NPU_ALLOC_CONF", f"expandable_segments cannot be used with {option}")
    if {"PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} <= settings.keys():
        yield Note("conflict", "PYTORCH_NPU_ALLOC_CONF", "new torch_npu releases exit if PYTORCH_ALLOC_CONF is set too")


def _advice(settings: dict[str, str], device_types: set[str]) -> Iterator[tuple[str, str]]:
    for variable in ("ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"):
        if settings.get(variable) == "1":
            yield variable, "the value 1 adds a host-device sync to every launch, so use it only for debugging"
    if "npu" in device_types:
        if settings.get("TASK_QUEUE_ENABLE") == "2":
            yield "TASK_QUEUE_ENABLE", "graphs cannot be captured with the value 2, so use 1 if you generate text"
        else:
            yield "TASK_QUEUE_ENABLE", "use 2 for eager training (it needs more memory), and 1 to capture graphs"
        if settings.get("CPU_AFFINITY_CONF", "0") == "0":
            yield (
                "CPU_AFFINITY_CONF",
                "1 or 2 binds each process to the CPU cores near its NPU, but can slow data loaders",
            )
        if "HCCL_OP_EXPANSION_MODE" not in settings:
            yield "HCCL_OP_EXPANSION_MODE", "with several NPUs, the value AIV schedules collectives on the vector cores"
    for kind in sorted(device_types & {"npu", "cuda"}):
        variable = f"PYTORCH_{kind.upper()}_ALLOC_CONF"
        allocator = _options(settings.get(variable) or settings.get("PYTORCH_ALLOC_CONF", ""))
        if allocator.get("expandable_segments") != "True":
            yield variable, "expandable_segments:True reduces memory fragmentation when sequence lengths vary"
        elif kind == "npu":
            yield variable, "expandable_segments breaks the sleep mode of vllm-ascend, so unset it if you use that mode"
    if not any(name in settings.get("LD_PRELOAD", "") for name in ("jemalloc", "tcmalloc")):
        yield "LD_PRELOAD", "preloading libjemalloc.so.2 reduces fragmentation and lock contention in host memory"
