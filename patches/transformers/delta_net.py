"""Gated delta-net layers on a packed or compact row.

Only their convolution and recurrence mix tokens. So the projections and the norm run on the row as it is, and between
them the tokens are laid out for stock's own functions, which then need no bounds:

- A compact row goes back into the batch's shape, with the zeros that stock has at padding.
- Packed samples are set apart by gaps. The zeros there empty the convolution's window, and the gate wipes the state.

This can go once transformers keeps samples apart on every device.
"""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._compact._plan import Plan
from accel._dispatch._context import can_read
from accel._models._families import Family
from accel._splicing._skipped import stepped_aside
from accel._splicing._splice import Splice, reroute, rewrite, splice
from accel._support._log import NothingToPatch, warn_once
from accel.patches.transformers import packed
from accel.patches.transformers.packed_mask import Bounds, PackedMask
from accel.patches.transformers.splicers import Together, Undo

BOUNDS = ("cu_seq_lens_q", "seq_idx")  # from which flash-linear-attention and causal-conv1d keep samples apart
_WIPE = -1e4  # a log of the decay whose exponential is exactly zero
_RESTARTS = "the position ids mark several samples in a row"
_CARRIES = "The linear attention would carry each into the next"


def _is_ours(mask: object) -> bool:
    return type(mask) is PackedMask


def _plan(layer: Any, mask: PackedMask) -> Plan:
    return mask.bounds.apart(layer.conv_kernel_size) if isinstance(mask.bounds, Bounds) else mask.bounds.plan


def _spread(
    layer: Any, mask: PackedMask, qkv: Tensor, b: Tensor, a: Tensor, options: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any], int, int]:
    """`qkv` has its channels before its tokens."""
    plan = _plan(layer, mask)
    qkv, b, a = (plan.spread(t.flatten(0, 1)) for t in (qkv.transpose(1, 2), b, a))
    return qkv.transpose(1, 2), b, a, {name: options[name] for name in options if name not in BOUNDS}, *plan.shape


def _wipe_at_gaps(layer: Any, mask: PackedMask, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(mask.bounds, Bounds):
        return beta, g
    plan = _plan(layer, mask)
    gaps = (plan.nodes == len(plan.kept)).to(g.device).view(*plan.shape, 1)
    return beta.masked_fill(gaps, 0), g.masked_fill(gaps, _WIPE)


def _gather(layer: Any, mask: PackedMask, out: Tensor) -> tuple[Tensor, int, int]:
    return _plan(layer, mask).compact(out), mask.bounds.rows, mask.bounds.width


_HELPERS = {"is_ours": _is_ours, "spread": _spread, "wipe_at_gaps": _wipe_at_gaps, "gather": _gather}
_STEPS = {  # stock's statements, and what becomes of them
    "X = apply_mask_to_padding_states(X, attention_mask)": """
        if not is_ours(attention_mask):
            ...
    """,
    """
    QKV = self.in_proj_qkv(X)
    QKV = QKV.transpose(1, 2)
    Z = self.in_proj_z(X)
    Z = Z.reshape(ROWS, LENGTH, -1, self.head_v_dim)
    B = self.in_proj_b(X)
    A = self.in_proj_a(X)
    """: """
        ...
        if is_ours(attention_mask):
            QKV, B, A, kwargs, ROWS, LENGTH = spread(self, attention_mask, QKV, B, A, kwargs)
    """,
    """
    BETA = B.sigmoid()
    G = -self.A_log.float().exp() * F.softplus(A.float() + self.dt_bias)
    """: """
        ...
        if is_ours(attention_mask):
            BETA, G = wipe_at_gaps(self, attention_mask, BETA, G)
    """,
    """
    OUT = OUT.reshape(-1, self.head_v_dim)
    Z = Z.reshape(-1, self.head_v_dim)
    OUT = self.norm(OUT, Z)
    OUT = OUT.reshape(ROWS, LENGTH, -1)
    """: """
        if is_ours(attention_mask):
            OUT, ROWS, LENGTH = gather(self, attention_mask, OUT)
        ...
    """,
}


def _rewrite(pattern: str, template: str, family: Family, module: ModuleType) -> Splice:
    path = f"{family.name('delta_net', module)}.forward"
    return rewrite(module, path, pattern=pattern, template=template, helpers=_HELPERS)


def mix_by_sample(family: Family, module: ModuleType) -> Undo:
    """Has the layer take a `PackedMask`."""
    if not hasattr(module, "create_recurrent_attention_mask"):
        raise NothingToPatch("this release has no mask for each kind of layer, which came with 5.13")
    return Together(*(partial(_rewrite, *step) for step in _STEPS.items()))(family, module)


def _pass_bounds_as_the_masks(family: Family, module: ModuleType) -> Splice:
    forward = getattr(module, family.name("delta_net", module)).forward
    return splice(
        module,
        f"{family.name('text_model', module)}.forward",
        pattern="""
            MASKS = {
                "full_attention": create_causal_mask(**INPUTS),
                "linear_attention": create_recurrent_attention_mask(**INPUTS),
            }
        """,
        also_skips=[packed.sdpa_mask_builder()],
        guard="_masks := packed_masks(self, INPUTS, kwargs)",
        fused="MASKS = _masks",
        helpers={"packed_masks": partial(_packed_masks, module, packed.attention_guard(family, module), forward)},
    )


def _packed_masks(
    upstream: Any,
    attends_within: packed.Guard,
    forward: object,
    model: Any,
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[str, Any] | None:
    """None where stock finds no samples."""
    positions, embeds = inputs["position_ids"], inputs["inputs_embeds"]
    has_bounds = all(options.get(name) is not None for name in BOUNDS)
    if any(inputs.get(name) is not None for name in ("attention_mask", "cache", "past_key_values")):
        if not has_bounds and _only_flash_attention_finds_samples(model, inputs):
            warn_once(f"{_RESTARTS}, which FlashAttention keeps apart. {_CARRIES}: pass use_cache=False and no mask")
        return None
    if is_dynamo_compiling() and positions is not None and not has_bounds:
        # The gaps would differ from batch to batch, so a graph cannot have them.
        torch._assert_async((positions.diff() == 1).all(), f"{_RESTARTS}. {_CARRIES}: do not compile the text model")
    if not can_read(positions) or (mask := packed.packed_mask(positions, embeds)) is None:
        return None
    takes_bounds = attends_within(model, positions, options) and packed.repays(model, embeds, mask)
    full = mask if takes_bounds else upstream.create_causal_mask(**inputs)
    assert isinstance(mask.bounds, Bounds)
    if not _needs_gaps(model, forward, mask.bounds, options):
        return {"full_attention": full, "linear_attention": None}
    if not has_bounds:
        warn_once(
            f"the position ids of this {model.config.model_type} batch restart within a row. Stock transformers would "
            "carry each sample into the next through the linear attention, and accel keeps them apart"
        )
    return {"full_attention": full, "linear_attention": PackedMask(mask.bounds)}


def _only_flash_attention_finds_samples(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Beside a cache or a mask of ones, the other implementations take a row for one sample."""
    positions, embeds, mask = inputs["position_ids"], inputs["inputs_embeds"], inputs.get("attention_mask")
    if "flash" not in model.config._attn_implementation or embeds.shape[1] == 1 or not can_read(positions):
        return False
    return len(embeds) == 1 and (mask is None or mask.all()) and packed.packed_mask(positions, embeds) is not None


def _needs_gaps(model: Any, forward: object, bounds: Bounds, options: Mapping[str, Any]) -> bool:
    given = options.get("cu_seq_lens_q")
    if given is not None and options.get("seq_idx") is not None and _has_kernels_for_bounds(bounds.device):
        return False
    if given is not None and not torch.equal(given.to(bounds.cu_seqlens), bounds.cu_seqlens):
        return stepped_aside("packed_attention", "cu_seq_lens_q disagrees with the position ids")
    layers = [layer for layer in model.layers if hasattr(layer, "linear_attn")]
    if all(packed.takes_bounds(layer, layer.linear_attn, forward) for layer in layers):
        return True
    reason = "a layer is compiled, or its linear attention is replaced or hooked, so accel cannot keep samples apart"
    warn_once(reason)
    return stepped_aside("packed_attention", reason)


def _has_kernels_for_bounds(device: torch.device) -> bool:
    # transformers has imported them, if they are installed.
    return device.type == "cuda" and all(sys.modules.get(package) for package in ("fla", "causal_conv1d"))


def _without_bounds(encode: Any, *args: Any, **options: Any) -> Any:
    """The text's would collide with the tower's own in FlashAttention."""
    return encode(*args, **{name: options[name] for name in options if name not in BOUNDS})


def _keep_bounds_from_the_tower(family: Family, module: ModuleType) -> Splice:
    encoders = dict.fromkeys(["self.get_image_features", "self.get_video_features"], _without_bounds)
    return reroute(module, f"{family.name('body', module)}.forward", encoders)


PACKING = Together(mix_by_sample, packed.attend_by_sample, _keep_bounds_from_the_tower, _pass_bounds_as_the_masks)
