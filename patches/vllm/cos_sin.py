"""mRoPE's cos and sin, built once per forward. This can go once vLLM passes them down to its layers.

The model makes a new alias of `positions` on entry, with an empty memo as a note. The first layer to run
builds the table, and the others find it there. Nothing is kept on a module or in a global, so the table
ends with its forward, and no other model, thread or step can see it. The vision tower does the same with
its `cu_seqlens`.
"""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from accel._internal import note_on, with_note
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm.engine import LAYERS, MODELS, vllm_patch
from accel.plugin import rewrite, splice


def _open_memo(model: str, module: ModuleType) -> None:
    rewrite(
        module,
        f"{model}.forward",
        pattern=[
            "for INDEX, LAYER in islice(enumerate(self.layers), self.start_layer, self.end_layer): ...",
            "for INDEX, LAYER in enumerate(self.layers[self.start_layer : self.end_layer]): ...",  # Omni's
            "for INDEX, LAYER in enumerate(islice(self.layers, self.start_layer, self.end_layer), "
            "start=self.start_layer): ...",  # Qwen3.5's
        ],
        template="""
            positions = with_memo(positions)
            ...
        """,
        helpers={"with_memo": with_memo},
    )


def with_memo(positions: Tensor) -> Tensor:
    return with_note(positions, "memo", {})


def has_memo(positions: Tensor | None) -> bool:
    return note_on(positions, "memo") is not None


def memo_of(positions: Tensor, rotary: object, like: Tensor) -> dict[str, Any]:
    """Positions from any other caller get a memo that is never seen again."""
    memos: dict[Any, dict[str, Any]] = note_on(positions, "memo") if has_memo(positions) else {}
    key = rotary, like.dtype
    if key not in memos:
        memos[key] = {}
    return memos[key]


def _hoist_native(module: ModuleType) -> None:
    """The gather, and the interleaving of time, height and width. vLLM's own statements fill the memo."""
    path = "MRotaryEmbedding.forward_native"
    pattern = """
        ROWS = CACHE[positions]
        COS, SIN = ROWS.chunk(2, dim=-1)
        if positions.ndim == 2: ...
    """
    rewrite(
        module,
        path,
        fingerprint=FINGERPRINTS["vllm MRotaryEmbedding.forward_native"],
        pattern=pattern,
        template="...\nmemo_of(positions, self, CACHE)['interleaved'] = COS, SIN",
        helpers={"memo_of": memo_of},
    )
    splice(
        module,
        path,
        pattern=pattern,
        guard="_tables := memo_of(positions, self, CACHE).get('interleaved')",
        fused="COS, SIN = _tables",
        helpers={"memo_of": memo_of},
    )


def _hoist_cuda(module: ModuleType) -> None:
    """The gather, and the two copies that vLLM's Triton kernel would make of it."""
    splice(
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


MROPE = f"{LAYERS}.rotary_embedding.mrope"
PATCHES = [
    vllm_patch("vllm_cos_sin", f"{MODELS}.qwen3_vl", partial(_open_memo, "Qwen3LLMModel")),
    vllm_patch("vllm_cos_sin", f"{MODELS}.qwen3_vl_moe", partial(_open_memo, "Qwen3MoeLLMModel")),
    vllm_patch("vllm_cos_sin", f"{MODELS}.qwen3_omni_moe_thinker", partial(_open_memo, "Qwen3MoeLLMModel")),
    vllm_patch("vllm_cos_sin", f"{MODELS}.qwen3_next", partial(_open_memo, "Qwen3NextModel")),  # Qwen3.5's base
    vllm_patch("vllm_cos_sin", MROPE, _hoist_native),
    vllm_patch("vllm_cos_sin", MROPE, _hoist_cuda),
]
