"""mRoPE's cos and sin, built once per forward. This can go once vLLM passes them down to its layers.

The model makes a new alias of `positions` on entry, and hangs an empty memo on it. The first layer to run
builds the table, and the others find it there. Nothing is kept on a module or in a global, so the table
ends with its forward, and no other model, thread or step can see it. The vision tower does the same with
its `cu_seqlens`.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from accel._splicing._splice import Splice, rewrite, splice
from accel.patches.fingerprints import FINGERPRINTS


def open_memo(model: str, module: ModuleType) -> Splice:
    return rewrite(
        module,
        f"{model}.forward",
        pattern=[
            "for INDEX, LAYER in islice(enumerate(self.layers), self.start_layer, self.end_layer): ...",
            "for INDEX, LAYER in enumerate(self.layers[self.start_layer : self.end_layer]): ...",  # Omni's
        ],
        template="""
            positions = with_memo(positions)
            ...
        """,
        helpers={"with_memo": with_memo},
    )


def with_memo(positions: Tensor) -> Tensor:
    alias: Any = positions[...]  # the engine refills the original for every step
    alias.accel_memo = {}
    return alias  # type: ignore[no-any-return]


def has_memo(positions: Tensor | None) -> bool:
    return hasattr(positions, "accel_memo")


def memo_of(positions: Tensor, rotary: object, like: Tensor) -> dict[str, Any]:
    """Positions from any other caller get a memo that is never seen again."""
    memos: dict[Any, dict[str, Any]] = getattr(positions, "accel_memo", {})
    key = rotary, like.dtype
    if key not in memos:
        memos[key] = {}
    return memos[key]


def hoist_native(module: ModuleType) -> Splice:
    """The gather, and the interleaving of time, height and width. vLLM's own statements fill the memo."""
    return rewrite(
        module,
        "MRotaryEmbedding.forward_native",
        fingerprint=FINGERPRINTS["vllm MRotaryEmbedding.forward_native"],
        pattern="""
            ROWS = CACHE[positions]
            COS, SIN = ROWS.chunk(2, dim=-1)
            if positions.ndim == 2: ...
        """,
        template="""
            _memo = memo_of(positions, self, CACHE)
            if "interleaved" not in _memo:
                ...
                _memo["interleaved"] = COS, SIN
            COS, SIN = _memo["interleaved"]
        """,
        helpers={"memo_of": memo_of},
    )


def hoist_cuda(module: ModuleType) -> Splice:
    """The gather, and the two copies that vLLM's Triton kernel would make of it."""
    return splice(
        module,
        "MRotaryEmbedding.forward_cuda",
        pattern="""
            ROWS = CACHE[positions]
            COS, SIN = ROWS.chunk(2, dim=-1)
        """,
        fused="ROWS, COS, SIN = split_once(positions, self, CACHE)",
        helpers={"split_once": _split_once},
    )


def _split_once(positions: Tensor, rotary: object, cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    memo = memo_of(positions, rotary, cache)
    if "split" not in memo:
        rows = cache[positions]
        cos, sin = rows.chunk(2, dim=-1)
        memo["split"] = rows, cos.contiguous(), sin.contiguous()
    rows, cos, sin = memo["split"]
    return rows, cos, sin
