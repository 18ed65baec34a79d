"""The model families of transformers."""

from collections.abc import Iterator, Sequence
from functools import partial

from accel import Patch
from accel._models._families import FAMILIES
from accel._registry._hooks import Groundwork
from accel.patches.transformers import (
    attention,
    checkpointing,
    compact,
    deepstack,
    delta_net,
    experts,
    generate,
    grids,
    loss,
    matmul,
    mixed_batches,
    norms,
    packed,
    positions,
    text_layer,
    vision_tower,
    watching,
)
from accel.patches.transformers.splicers import ByRecurrence, On, Splicer

# By name: the ops that it calls, and its splicers. Each of those is right without the others.
_PATCHES: dict[str, tuple[tuple[str, ...], Sequence[Splicer]]] = {
    "text_norm": (("rms_norm", "zero_centred_rms_norm", "gated_rms_norm"), norms.SPLICERS),
    "text_add_norm": (("add_rms_norm", "add_zero_centred_rms_norm"), text_layer.RESIDUAL_SPLICERS),
    "text_mlp": (("swiglu", "linear_swiglu"), [On("mlp", text_layer.fuse_mlp)]),
    "text_rotary": (("rotary_qk",), [On("rotary", text_layer.fuse_rotary)]),
    "text_norm_rotary": (("norm_rotary_qk", "zero_centred_norm_rotary_qk"), [text_layer.fuse_norm_and_rotary]),
    "attention": (("attention",), attention.SPLICERS),
    "vision_patch_embed": ((), [On("patch_embed", vision_tower.embed_by_matmul)]),
    "vision_rotary": (("rotary_qk",), [vision_tower.fuse_rotary, On("vision_attention", vision_tower.split_in_place)]),
    "vision_add_norm": (("add_layer_norm",), [vision_tower.fuse_residual]),
    "vision_add_rms_norm": (("add_rms_norm",), [vision_tower.fuse_residual_with_rms_norm]),
    "vision_mlp": (("swiglu", "linear_swiglu"), [On("vision_mlp", text_layer.fuse_mlp)]),
    "vision_attention": (("varlen_attention",), [On("vision_attention", vision_tower.attend_once)]),
    "vision_grids": ((), grids.SPLICERS),
    "position_ids": ((), [positions.vectorise]),
    "deepstack": ((), deepstack.SPLICERS),
    "linear": (("linear",), matmul.SPLICERS),
    "experts": (("experts",), experts.SPLICERS),
    "generate": (("decode_attention", "linear_qkv"), generate.SPLICERS),
    "loss": (("cross_entropy",), loss.SPLICERS),
    "fused_loss": (("cross_entropy", "linear_cross_entropy"), loss.FUSED_SPLICERS),
    "packed_attention": (("varlen_attention",), [ByRecurrence(packed.PACKING, delta_net.PACKING)]),
    "mixed_batches": ((), mixed_batches.SPLICERS),
    "compact": (("varlen_attention", "prefix_attention"), compact.SPLICERS),
}


def patches() -> Iterator[Patch]:
    yield Groundwork("checkpointing", checkpointing.WAITS_FOR, checkpointing.keep_the_path)
    yield Patch("generate", generate.LOOPS, generate.watch_calls, ops=_PATCHES["generate"][0])
    yield Patch("decode_graph", generate.LOOPS, generate.allow_graphs)
    for family in FAMILIES:
        for part in watching.PARTS:
            yield Groundwork("status", family.module, partial(watching.watch, family, part))
        for name in family.patches:
            ops, splicers = _PATCHES[name]
            for splicer in splicers:
                if not isinstance(splicer, On) or splicer.part in family.parts:
                    yield Patch(name, family.module, partial(splicer, family), ops=ops)
        if family.vision and "mixed_batches" not in family.patches:
            yield Patch("mixed_batches", family.module, partial(mixed_batches.warn_of_absence, family))
        if "compact" not in family.patches:
            yield Patch("compact", family.module, compact.note_absence)
