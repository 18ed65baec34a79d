"""Advice on the variables that decide how fast the host feeds a device. docs/guides/optimization.md has the sources."""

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
            yield Note("unknown", variable, f"{settings[variable]!r} is none of {', '.join(choices)}")
    if settings.get("ASCEND_LAUNCH_BLOCKING") == "1" and settings.get("TASK_QUEUE_ENABLE") in ("1", "2"):
        yield Note("conflict", "TASK_QUEUE_ENABLE", "has no effect, since ASCEND_LAUNCH_BLOCKING=1 turns the queue off")
    allocator = _options(settings.get("PYTORCH_NPU_ALLOC_CONF", ""))
    for option in ("max_split_size_mb", "garbage_collection_threshold"):
        if option in allocator and allocator.get("expandable_segments") == "True":
            yield Note("conflict", "PYTORCH_NPU_ALLOC_CONF", f"expandable_segments excludes {option}")
    if {"PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} <= settings.keys():
        yield Note("conflict", "PYTORCH_NPU_ALLOC_CONF", "new torch_npu releases exit if PYTORCH_ALLOC_CONF is set too")


def _advice(settings: dict[str, str], device_types: set[str]) -> Iterator[tuple[str, str]]:
    for variable in ("ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING"):
        if settings.get(variable) == "1":
            yield variable, "makes the host wait for every launch: unset it unless you are debugging"
    if "npu" in device_types:
        if settings.get("TASK_QUEUE_ENABLE") == "2":
            yield "TASK_QUEUE_ENABLE", "graph capture refuses 2: use 1 for a rollout that captures graphs"
        else:
            yield "TASK_QUEUE_ENABLE", "2 suits eager training, at more peak memory; 1 suits graph capture"
        if settings.get("CPU_AFFINITY_CONF", "0") == "0":
            yield "CPU_AFFINITY_CONF", "1 or 2 binds each process to its NPU's cores; measure, as it can slow loaders"
        if "HCCL_OP_EXPANSION_MODE" not in settings:
            yield "HCCL_OP_EXPANSION_MODE", "with several NPUs, AIV schedules collectives on the vector cores"
    for kind in sorted(device_types & {"npu", "cuda"}):
        variable = f"PYTORCH_{kind.upper()}_ALLOC_CONF"
        allocator = _options(settings.get(variable) or settings.get("PYTORCH_ALLOC_CONF", ""))
        if allocator.get("expandable_segments") != "True":
            yield variable, "expandable_segments:True reduces fragmentation when lengths vary"
        elif kind == "npu":
            yield variable, "expandable_segments fails vllm-ascend's sleep mode: unset it for such a rollout"
    if not any(name in settings.get("LD_PRELOAD", "") for name in ("jemalloc", "tcmalloc")):
        yield "LD_PRELOAD", "libjemalloc.so.2 reduces the host's fragmentation and lock contention"
