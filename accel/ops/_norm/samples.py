"""Inputs of the norms, for checks, tests and benchmarks."""

from collections.abc import Callable

from accel._registry._op import Args, Make, Widths


def rms_probe(make: Make, width: int) -> Args:
    # A large eps shows a kernel that ignores it.
    return make(1, max(3, 2048 // width), width), make(width), 0.1


def rms_usual(make: Make) -> dict[str, Args]:
    return {
        "hidden 2048": (make(2, 5, 2048), make(2048), 1e-6),
        "hidden 5120": (make(1, 3, 5120), make(5120), 1e-6),
        "heads of 128": (make(2, 9, 4, 128), make(128), 1e-6),
        "one token": (make(1, 1, 4096), make(4096), 1e-6),
        "vector": (make(2560), make(2560), 1e-5),
        "odd width": (make(37, 75), make(75), 1e-6),
        "squares beyond fp16": (make(8, 256) * 2000, make(256), 1e-6),
        "as small as eps": (make(8, 256) / 1000, make(256), 1e-6),
        "slice of wider rows": (make(9, 3, 128)[:, 1], make(128), 1e-6),
        "transposed": (make(128, 20).T, make(256)[::2], 1e-6),
        "expanded": (make(1, 512).expand(4, 512), make(512), 1e-6),
        "fp32 weight": (make(9, 256), make(256).float(), 1e-6),
        "fp32 input": (make(9, 256).float(), make(256), 1e-6),
    }


def rms_bad(make: Make) -> dict[str, Args]:
    return {
        "short weight": (make(4, 64), make(32), 1e-6),
        "weight of one": (make(4, 64), make(1), 1e-6),
        "matrix weight": (make(4, 64), make(4, 64), 1e-6),
        "scalars": (make(), make(), 1e-6),
    }


def rms_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {
        f"hidden {w.hidden}": lambda make, tokens: (make(1, tokens, w.hidden), make(w.hidden), 1e-6),
        f"{w.heads} heads of {w.head}": lambda make, tokens: (make(1, tokens, w.heads, w.head), make(w.head), 1e-6),
    }


def _inputs(make: Make, *shape: int) -> Args:
    # Off centre, to tell one norm from the other.
    return make(*shape) + 1, make(*shape), make(shape[-1])


def _strided_inputs(make: Make) -> Args:
    return make(9, 3, 128)[:, 1], make(128, 9).T, make(256)[::2]


def _probe_inputs(make: Make, width: int) -> Args:
    return _inputs(make, max(3, 2048 // width), width)


def _bad_sums(make: Make, *rest: object) -> dict[str, Args]:
    return {
        "broadcast": (make(4, 64), make(1, 64), make(64), *rest),
        "short weight": (make(4, 64), make(4, 64), make(32), *rest),
    }


def add_rms_probe(make: Make, width: int, round_sum: bool) -> Args:
    return *_probe_inputs(make, width), 0.1, round_sum


def add_rms_usual(make: Make) -> dict[str, Args]:
    return {
        "hidden 2560": (*_inputs(make, 2, 3, 2560), 1e-6, True),
        "one token": (*_inputs(make, 1, 1, 4096), 1e-6, True),
        "odd width": (*_inputs(make, 37, 75), 1e-6, True),
        "unrounded sum": (*_inputs(make, 5, 2048), 1e-6, False),
        "strided": (*_strided_inputs(make), 1e-6, True),
        "as under autocast": (make(9, 256), make(9, 256).float(), make(256).float(), 1e-6, True),
        "fp32 weight": (make(9, 256), make(9, 256), make(256).float(), 1e-6, True),
    }


def add_rms_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"hidden {w.hidden}": lambda make, tokens: (*_inputs(make, 1, tokens, w.hidden), 1e-6, True)}


def add_rms_bad(make: Make) -> dict[str, Args]:
    return _bad_sums(make, 1e-6, True)


def add_layer_probe(make: Make, width: int) -> Args:
    return *_probe_inputs(make, width), make(width), 0.1


def add_layer_usual(make: Make) -> dict[str, Args]:
    return {
        "hidden 1152": (*_inputs(make, 7, 1152), make(1152), 1e-6),
        "odd width": (*_inputs(make, 2, 19, 75), make(75), 1e-6),
        "far off centre": (make(9, 256) + 30, make(9, 256), make(256), make(256), 1e-6),
        "strided": (*_strided_inputs(make), make(256)[::2], 1e-6),
        "fp32 weight": (make(9, 256), make(9, 256), make(256).float(), make(256).float(), 1e-6),
        "as under autocast": (make(9, 256), make(9, 256).float(), make(256).float(), make(256).float(), 1e-6),
    }


def add_layer_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    width = w.vision_heads * w.vision_head
    return {f"vision {width}": lambda make, tokens: (*_inputs(make, tokens, width), make(width), 1e-6)}


def add_layer_bad(make: Make) -> dict[str, Args]:
    return _bad_sums(make, make(64), 1e-6)


def pair_probe(make: Make, width: int) -> Args:
    """For a norm of x with a second tensor like it: a residual or a gate."""
    return *_probe_inputs(make, width), 0.1


def pair_usual(make: Make) -> dict[str, Args]:
    return {
        "hidden 2560": (*_inputs(make, 2, 3, 2560), 1e-6),
        "heads of 128": (*_inputs(make, 40, 128), 1e-6),
        "odd width": (*_inputs(make, 37, 75), 1e-6),
        "a large second tensor": (make(9, 128), make(9, 128) * 60, make(128), 1e-6),
        "strided": (*_strided_inputs(make), 1e-6),
        "fp32 weight": (make(9, 256), make(9, 256), make(256).float(), 1e-6),
    }


def gated_workloads(w: Widths) -> dict[str, Callable[[Make, int], Args]]:
    return {f"{w.heads} heads of {w.head}": lambda make, tokens: (*_inputs(make, tokens * w.heads, w.head), 1e-6)}


def pair_bad(make: Make) -> dict[str, Args]:
    return _bad_sums(make, 1e-6)
