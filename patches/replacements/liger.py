"""Liger's layers. It puts them in the place of a class, or sets their `forward` on the modules of a loaded model."""

from functools import partial
from typing import Any

from torch import Tensor

from accel._internal import why_not_plain_float
from accel.ops._rotary import rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.replacements import layers, liger_heads, parts
from accel.patches.replacements.experts import fuse_experts
from accel.patches.replacements.parts import Theirs
from accel.patches.transformers.layers import norms
from accel.patches.transformers.layers.rotary import why_not_alike
from accel.patches.transformers.vision.tower import rotate
from accel.plugin import Patch, Refusal


def _known(file: str, *arguments: Any, **settings: Any) -> list[Patch]:
    module = f"liger_kernel.transformers.{file}"
    return parts.known(module, *arguments, helpers=FINGERPRINTS["Liger helpers"], **settings)


def _why_not_settings(op: str, norm: Any, **settings: object) -> Refusal | None:
    """Liger reads `variance_epsilon`, where some fusions read `eps`."""
    own = norm.__dict__
    eps = own.get("variance_epsilon")
    if eps is None or own.get("eps", eps) != eps or [own.get(name) for name in settings] != list(settings.values()):
        return Refusal(
            "unsupported",
            type(norm).__name__,
            "has Liger settings (such as the offset, casting mode or epsilon) that differ from the model's own norm",
        )
    return layers.why_no_kernel(op, norm)


_why_not_plain = partial(_why_not_settings, "rms_norm", offset=0.0, casting_mode="llama")
_why_not_zero_centred = partial(_why_not_settings, "zero_centred_rms_norm", offset=1.0, casting_mode="gemma")
_why_not_layer_norm = partial(_why_not_settings, "add_layer_norm")


def _fuse_norm(theirs: Theirs) -> None:
    theirs.splice(
        refuses="why_not_norm(self, hidden_states)",
        fused="return normed(self, hidden_states)",
        helpers={"why_not_norm": _why_not_norm, "normed": _normed},
    )


def _why_not_norm(norm: Any, x: Tensor) -> Refusal | None:
    if norm.offset:
        return _why_not_zero_centred(norm) or layers.why_not_norm(norm, x)
    return _why_not_plain(norm) or layers.why_not_plain_norm(norm, x)


def _normed(norm: Any, x: Tensor) -> Tensor:
    return (norms.zero_centred_normed if norm.offset else norms.normed)(x, norm.weight, norm.variance_epsilon)


def _fuse_rotary(theirs: Theirs) -> None:
    theirs.splice(
        guard="is_usual(q, cos, sin, unsqueeze_dim, rotary_dim)",
        refuses="why_not_alike(q, k, cos, sin)",
        fused="return rotary_qk(q, k, cos.unsqueeze(1), sin.unsqueeze(1), False)",
        helpers={"is_usual": _is_usual, "why_not_alike": why_not_alike, "rotary_qk": rotary_qk},
    )


def _fuse_vision_rotary(theirs: Theirs) -> None:
    theirs.splice(
        guard="is_usual(q, cos, sin)",
        refuses="why_not_float('the input', q)",
        fused="return rotate(q, k, cos, sin)",
        helpers={"is_usual": _is_usual, "why_not_float": why_not_plain_float, "rotate": rotate},
    )


def _is_usual(q: Tensor, cos: Tensor, sin: Tensor, heads_dim: int = 1, rotary_dim: int | None = None) -> bool:
    """Liger's own kernel stays for the other layouts that it takes. It gives cos and sin no gradient."""
    turns_whole_heads = rotary_dim is None and cos.dim() == q.dim() - 1 and cos.shape[-1] == q.shape[-1]
    is_learnt = cos.requires_grad or sin.requires_grad
    return turns_whole_heads and heads_dim == 1 and not is_learnt and layers.has_a_rotary(q)


_NORM = "rms_norm", "LigerRMSNorm.forward", FINGERPRINTS["Liger norm"]
_ROTARY = "rope", "liger_rotary_pos_emb", FINGERPRINTS["Liger rotary"]
PATCHES = [
    *_known(*_NORM, parts.NORM, _fuse_norm, refuses=_why_not_plain),
    *_known(*_NORM, parts.ZERO_CENTRED_NORM, refuses=_why_not_zero_centred),
    *_known(
        "layer_norm",
        "LigerLayerNorm.forward",
        FINGERPRINTS["Liger layer norm"],
        parts.LAYER_NORM,
        refuses=_why_not_layer_norm,
    ),
    *_known("swiglu", "LigerSwiGLUMLP.forward", FINGERPRINTS["Liger MLP"], parts.MLP, layers.fuse_mlp),
    *_known("swiglu", "LigerQwen3MoeSwiGLUMLP.forward", FINGERPRINTS["Liger MLP"], parts.MLP, layers.fuse_mlp),
    *_known("swiglu", "LigerExperts.forward", FINGERPRINTS["Liger experts"], parts.EXPERTS, fuse_experts),
    *_known(*_ROTARY, parts.ROTARY, _fuse_rotary),
    *_known(*_ROTARY, parts.PARTIAL_ROTARY),
    *_known(
        "rope",
        "liger_rotary_pos_emb_vision",
        FINGERPRINTS["Liger vision rotary"],
        parts.VISION_ROTARY,
        _fuse_vision_rotary,
    ),
    *_known(
        "qwen2vl_mrope",
        "liger_multimodal_rotary_pos_emb",
        FINGERPRINTS["Liger multimodal rotary"],
        parts.MULTIMODAL_ROTARY,
    ),
    *liger_heads.PATCHES,
]
