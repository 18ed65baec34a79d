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
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import can_read, contains, warn_once
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.packing.attention import (
    BoundsGuard,
    mask_from_starts,
    packed_mask,
    repays,
    require_apart,
    sdpa_mask_builder,
    why_no_lazy_mask,
)
from accel.patches.transformers.packing.mask import SPARE, Bounds, PackedMask, restored, spare
from accel.patches.transformers.packing.split import is_flash
from accel.plugin import Refusal, Unavailable, note_refusal, reroute, rewrite, splice

BOUNDS = ("cu_seq_lens_q", "seq_idx")  # from which flash-linear-attention and causal-conv1d keep samples apart
_WIPE = -1e4  # a log of the decay whose exponential is exactly zero
_RESTARTS = "the position ids mark several samples in one packed row"
_CARRIES = "The linear attention would carry its state from each sample into the next"


def _layout(layer: Any, mask: PackedMask) -> Layout:
    bounds: Any = mask.bounds  # a resumed prefill gives a delta net stock's mask
    return bounds.apart(layer.conv_kernel_size) if isinstance(bounds, Bounds) else bounds.layout


def _unless_packed(hide_padding: Any, x: Tensor, mask: Any) -> Any:
    return x if type(mask) is PackedMask else hide_padding(x, mask)


def _take_the_bounds(mask: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A `PackedMask` has them all, and stock's functions get none."""
    mask = restored(mask, options)
    if type(mask) is not PackedMask:
        return mask, options
    return mask, {name: options[name] for name in options if name not in (*BOUNDS, SPARE)}


def _spread(layer: Any, mask: Any, qkv: Tensor, b: Tensor, a: Tensor, *shape: int) -> tuple[Any, ...]:
    """Takes and returns the same variables. `qkv` has its channels before its tokens."""
    if type(mask) is not PackedMask:
        return qkv, b, a, *shape
    layout = _layout(layer, mask)
    qkv, b, a = (layout.spread(t.flatten(0, 1)) for t in (qkv.transpose(1, 2), b, a))
    return qkv.transpose(1, 2), b, a, *layout.shape


def _wipe_at_gaps(layer: Any, mask: Any, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    if type(mask) is not PackedMask or not isinstance(mask.bounds, Bounds):
        return beta, g
    layout = _layout(layer, mask)
    gaps = (layout.nodes == len(layout.kept)).to(g.device).view(*layout.shape, 1)
    return beta.masked_fill(gaps, 0), g.masked_fill(gaps, _WIPE)


def _gather(layer: Any, mask: Any, out: Tensor, rows: int, length: int) -> tuple[Tensor, int, int]:
    if type(mask) is not PackedMask:
        return out, rows, length
    return _layout(layer, mask).compact(out), mask.bounds.rows, mask.bounds.width


_HIDE_PADDING = "X = apply_mask_to_padding_states(X, attention_mask)"
_STEPS = {  # stock's statements, and what becomes of them
    """
    QKV = self.in_proj_qkv(X)
    QKV = QKV.transpose(1, 2)
    Z = self.in_proj_z(X)
    Z = Z.reshape(ROWS, LENGTH, -1, self.head_v_dim)
    B = self.in_proj_b(X)
    A = self.in_proj_a(X)
    """: "...\nQKV, B, A, ROWS, LENGTH = spread(self, attention_mask, QKV, B, A, ROWS, LENGTH)",
    """
    BETA = B.sigmoid()
    G = -self.A_log.float().exp() * F.softplus(A.float() + self.dt_bias)
    """: "...\nBETA, G = wipe_at_gaps(self, attention_mask, BETA, G)",
    """
    OUT = OUT.reshape(-1, self.head_v_dim)
    Z = Z.reshape(-1, self.head_v_dim)
    OUT = self.norm(OUT, Z)
    OUT = OUT.reshape(ROWS, LENGTH, -1)
    """: "OUT, ROWS, LENGTH = gather(self, attention_mask, OUT, ROWS, LENGTH)\n...",
}
_MASKS_BY_KIND = """
    MASKS = {
        "full_attention": create_causal_mask(**INPUTS),
        "linear_attention": create_recurrent_attention_mask(**INPUTS),
    }
"""
_TWO_MASKS = """
    FULL = create_causal_mask(
        config=self.config, inputs_embeds=EMBEDS, attention_mask=MASK, past_key_values=CACHE, position_ids=POSITIONS
    )
    LINEAR = self._update_linear_attn_mask(MASK, CACHE)
"""


def _takes_masks_by_kind(model: Modeling) -> bool:
    """Whether the text model takes a dict with a mask for each kind of layer, as it does from 5.13."""
    return hasattr(model.module, "create_recurrent_attention_mask")


def _takes_keywords(model: Modeling) -> bool:
    """Whether the delta net gets the call's other keywords, as it does from 5.9."""
    return "kwargs" in model.variables(model.forward("delta_net"))


def mix_by_sample(model: Modeling) -> None:
    """Has the layer take a `PackedMask`, and the text model a dict of them."""
    model.require_the_common_cache()
    path = model.forward("delta_net")
    if not contains(model.module, path, _HIDE_PADDING):
        raise Unavailable(Refusal("replaced", path, "does not mask the padding in the way that accel knows"))
    reroute(model.module, path, {"apply_mask_to_padding_states": _unless_packed})
    helpers = {"spread": _spread, "wipe_at_gaps": _wipe_at_gaps, "gather": _gather}
    for pattern, template in _STEPS.items():
        rewrite(model.module, path, pattern=pattern, template=template, helpers=helpers)
    _restore_the_mask(model)
    if not _takes_masks_by_kind(model):
        _take_masks_by_kind(model)


def _restore_the_mask(model: Modeling) -> None:
    """In the last function that gets the spare one."""
    if _takes_keywords(model):
        rewrite(
            model.module,
            model.forward("delta_net"),
            pattern=_HIDE_PADDING,
            template="attention_mask, kwargs = take_the_bounds(attention_mask, kwargs)\n...",
            helpers={"take_the_bounds": _take_the_bounds},
        )
    else:
        rewrite(
            model.module,
            model.forward("layer"),
            pattern="X = self.linear_attn(hidden_states=X, cache_params=CACHE, attention_mask=attention_mask)",
            template="attention_mask = restored(attention_mask, kwargs)\n...",
            helpers={"restored": restored},
        )


def _take_masks_by_kind(model: Modeling) -> None:
    path = model.forward("text_model")
    if not contains(model.module, path, _TWO_MASKS):
        raise Unavailable(Refusal("replaced", path, "does not make its masks in the way that accel knows"))
    reroute(model.module, path, {"create_causal_mask(**)": _full_mask, "self._update_linear_attn_mask": _linear_mask})


def _are_ours(masks: Any) -> bool:
    return type(masks) is dict and any(type(mask) is PackedMask for mask in masks.values())


def _full_mask(create: Any, **inputs: Any) -> Any:
    masks = inputs["attention_mask"]
    return masks.get("full_attention") if _are_ours(masks) else create(**inputs)


def _linear_mask(create: Any, masks: Any, cache: Any) -> Any:
    return masks.get("linear_attention") if _are_ours(masks) else create(masks, cache)


def pass_bounds_as_the_masks(model: Modeling) -> None:
    find = partial(
        _packed_masks, BoundsGuard(model), _DeltaNet(model.kind("delta_net").forward, _takes_keywords(model))
    )
    if _takes_masks_by_kind(model):
        pattern, inputs, fused = _MASKS_BY_KIND, "INPUTS", "MASKS = _masks"
    else:
        pattern, fused = _TWO_MASKS, "FULL, LINEAR = _masks['full_attention'], _masks['linear_attention']"
        inputs = (
            "dict(config=self.config, inputs_embeds=EMBEDS, attention_mask=MASK, past_key_values=CACHE, "
            "position_ids=POSITIONS)"
        )
    splice(
        model.module,
        model.forward("text_model"),
        pattern=pattern,
        also_skips=[sdpa_mask_builder()],
        guard=f"_masks := packed_masks(self, {inputs}, kwargs)",
        fused=fused,
        helpers={"packed_masks": find},
    )


class _DeltaNet(NamedTuple):
    """Stock's, in the loaded release."""

    forward: object
    takes_bounds: bool


def _packed_masks(
    guard: BoundsGuard, stock: _DeltaNet, model: Any, inputs: Mapping[str, Any], options: dict[str, Any]
) -> dict[str, Any] | None:
    """None where stock finds no samples. The layers get `options`, to which it may add."""
    positions, embeds = inputs["position_ids"], inputs["inputs_embeds"]
    has_bounds = all(options.get(name) is not None for name in BOUNDS)
    given, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    if _are_ours(given):
        return None
    if given is not None or cache is not None:
        require_apart(model, given, cache, options)
        if not has_bounds and _only_flash_attention_finds_samples(model, inputs):
            warn_once(
                f"{_RESTARTS}, and only FlashAttention keeps them apart. {_CARRIES}. Pass use_cache=False and no "
                "attention mask"
            )
        return None
    if is_dynamo_compiling() and positions is not None and not has_bounds:
        # The gaps would differ from batch to batch, so a graph cannot have them.
        never_restarts = (positions[:, 1:] > positions[:, :1]).all()
        torch._assert_async(never_restarts, f"{_RESTARTS}. {_CARRIES}. Do not compile the text model")
    if not can_read(positions) or (mask := packed_mask(on_host := positions.cpu(), embeds)) is None:
        return None
    takes_bounds = guard.takes_bounds(model, positions, options) and repays(model, embeds, mask)
    full = mask if takes_bounds else guard.module.create_causal_mask(**inputs)
    samples = _samples(model, stock, mask, _restarts(on_host, embeds), options)
    if samples is None:
        return {"full_attention": full, "linear_attention": None}
    if not has_bounds:
        warn_once(
            f"the position ids of this {model.config.model_type} batch restart within a row, so accel keeps the "
            "packed samples apart. The results differ from stock transformers, whose linear attention carries its "
            "state from each sample into the next"
        )
    options.update(spare(samples))
    return {"full_attention": full, "linear_attention": samples}


def _restarts(positions: Tensor, embeds: Tensor) -> PackedMask | None:
    """A sample starts where the count returns to its lowest so far, or below. Any other jump lies within a sample."""
    counter = positions.cpu().expand(embeds.shape[:2])
    return mask_from_starts(counter == counter.cummin(1).values, embeds.device)


def _only_flash_attention_finds_samples(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Beside a cache or a mask of ones, the other implementations take a row for one sample."""
    positions, embeds, mask = inputs["position_ids"], inputs["inputs_embeds"], inputs.get("attention_mask")
    if not is_flash(model.config) or embeds.shape[1] == 1 or not can_read(positions):
        return False
    return len(embeds) == 1 and (mask is None or mask.all()) and _restarts(positions, embeds) is not None


def _samples(
    model: Any, stock: _DeltaNet, of_attention: PackedMask, restarts: PackedMask | None, options: Mapping[str, Any]
) -> PackedMask | None:
    """Those to set apart by gaps, if any."""
    samples, given = restarts, options.get("cu_seq_lens_q")
    if given is not None:
        if stock.takes_bounds and options.get("seq_idx") is not None and _has_kernels_for_bounds(of_attention.device):
            return None
        if _agree(given, of_attention):  # the caller says that a jump starts a sample too
            samples = PackedMask(of_attention.bounds)
        elif restarts is not None and not _agree(given, restarts):
            note_refusal("packed_attention", Refusal("unsupported", "cu_seq_lens_q", "disagrees with the position ids"))
            return None
    if samples is None:
        return None
    layers = [layer for layer in model.layers if hasattr(layer, "linear_attn")]
    refusal = why_no_lazy_mask(layers, "linear_attn", stock.forward)
    # verl replaces the delta net's forward with one that keeps the samples apart by this keyword.
    if refusal and not (refusal.cause == "replaced" and options.get("cu_seqlens") is not None):
        warn_once(f"{refusal}, so accel cannot keep packed samples apart in the linear attention")
    return None if note_refusal("packed_attention", refusal) else samples


def _agree(cu_seqlens: Tensor, mask: PackedMask) -> bool:
    assert isinstance(mask.bounds, Bounds)
    return torch.equal(cu_seqlens.to(mask.bounds.cu_seqlens), mask.bounds.cu_seqlens)


def _has_kernels_for_bounds(device: torch.device) -> bool:
    # transformers has imported them, if they are installed.
    return device.type == "cuda" and all(sys.modules.get(package) for package in ("fla", "causal_conv1d"))


def _without_bounds(encode: Any, *args: Any, **options: Any) -> Any:
    """The text's would collide with the tower's own in FlashAttention."""
    return encode(*args, **{name: options[name] for name in options if name not in BOUNDS})


def keep_bounds_from_the_tower(model: Modeling) -> None:
    encoders = dict.fromkeys(["self.get_image_features", "self.get_video_features"], _without_bounds)
    reroute(model.module, model.forward("body"), encoders)
