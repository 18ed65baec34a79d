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
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import can_read, warn_once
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
from accel.plugin import Refusal, Unavailable, note_refusal, reroute, rewrite, splice

BOUNDS = ("cu_seq_lens_q", "seq_idx")  # from which flash-linear-attention and causal-conv1d keep samples apart
_WIPE = -1e4  # a log of the decay whose exponential is exactly zero
_RESTARTS = "the position ids mark several samples in a row"
_CARRIES = "The linear attention would carry each into the next"


def _layout(layer: Any, mask: PackedMask) -> Layout:
    return mask.bounds.apart(layer.conv_kernel_size) if isinstance(mask.bounds, Bounds) else mask.bounds.layout


def _unless_packed(hide_padding: Any, x: Tensor, mask: Any) -> Any:
    return x if type(mask) is PackedMask else hide_padding(x, mask)


def _spread(
    layer: Any, mask: Any, qkv: Tensor, b: Tensor, a: Tensor, options: dict[str, Any], *shape: int
) -> tuple[Any, ...]:
    """Takes and returns the same variables. `qkv` has its channels before its tokens."""
    if type(mask) is not PackedMask:
        return qkv, b, a, options, *shape
    layout = _layout(layer, mask)
    qkv, b, a = (layout.spread(t.flatten(0, 1)) for t in (qkv.transpose(1, 2), b, a))
    options = {name: options[name] for name in options if name not in (*BOUNDS, SPARE)}
    return qkv.transpose(1, 2), b, a, options, *layout.shape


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


_STEPS = {  # stock's statements, and what becomes of them
    # This also confirms the call that is rerouted.
    "X = apply_mask_to_padding_states(X, attention_mask)": "attention_mask = restored(attention_mask, kwargs)\n...",
    """
    QKV = self.in_proj_qkv(X)
    QKV = QKV.transpose(1, 2)
    Z = self.in_proj_z(X)
    Z = Z.reshape(ROWS, LENGTH, -1, self.head_v_dim)
    B = self.in_proj_b(X)
    A = self.in_proj_a(X)
    """: "...\nQKV, B, A, kwargs, ROWS, LENGTH = spread(self, attention_mask, QKV, B, A, kwargs, ROWS, LENGTH)",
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


def mix_by_sample(model: Modeling) -> None:
    """Has the layer take a `PackedMask`."""
    if not hasattr(model.module, "create_recurrent_attention_mask"):
        raise Unavailable(Refusal("absent", "this release", "has no mask for each kind of layer, which came with 5.13"))
    path = model.forward("delta_net")
    helpers = {"restored": restored, "spread": _spread, "wipe_at_gaps": _wipe_at_gaps, "gather": _gather}
    for pattern, template in _STEPS.items():
        rewrite(model.module, path, pattern=pattern, template=template, helpers=helpers)
    reroute(model.module, path, {"apply_mask_to_padding_states": _unless_packed})


def pass_bounds_as_the_masks(model: Modeling) -> None:
    splice(
        model.module,
        model.forward("text_model"),
        pattern="""
            MASKS = {
                "full_attention": create_causal_mask(**INPUTS),
                "linear_attention": create_recurrent_attention_mask(**INPUTS),
            }
        """,
        also_skips=[sdpa_mask_builder()],
        guard="_masks := packed_masks(self, INPUTS, kwargs)",
        fused="MASKS = _masks",
        helpers={"packed_masks": partial(_packed_masks, BoundsGuard(model), model.kind("delta_net").forward)},
    )


def _packed_masks(
    guard: BoundsGuard, forward: object, model: Any, inputs: Mapping[str, Any], options: dict[str, Any]
) -> dict[str, Any] | None:
    """None where stock finds no samples. The layers get `options`, to which it may add."""
    positions, embeds = inputs["position_ids"], inputs["inputs_embeds"]
    has_bounds = all(options.get(name) is not None for name in BOUNDS)
    given, cache = inputs.get("attention_mask"), inputs.get("cache", inputs.get("past_key_values"))
    if given is not None or cache is not None:
        require_apart(model, given, cache, options)
        if not has_bounds and _only_flash_attention_finds_samples(model, inputs):
            warn_once(f"{_RESTARTS}, which FlashAttention keeps apart. {_CARRIES}: pass use_cache=False and no mask")
        return None
    if is_dynamo_compiling() and positions is not None and not has_bounds:
        # The gaps would differ from batch to batch, so a graph cannot have them.
        never_restarts = (positions[:, 1:] > positions[:, :1]).all()
        torch._assert_async(never_restarts, f"{_RESTARTS}. {_CARRIES}: do not compile the text model")
    if not can_read(positions) or (mask := packed_mask(on_host := positions.cpu(), embeds)) is None:
        return None
    takes_bounds = guard.takes_bounds(model, positions, options) and repays(model, embeds, mask)
    full = mask if takes_bounds else guard.module.create_causal_mask(**inputs)
    samples = _samples(model, forward, mask, _restarts(on_host, embeds), options)
    if samples is None:
        return {"full_attention": full, "linear_attention": None}
    if not has_bounds:
        warn_once(
            f"the position ids of this {model.config.model_type} batch restart within a row. Stock transformers would "
            "carry each sample into the next through the linear attention, and accel keeps them apart"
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
    if "flash" not in model.config._attn_implementation or embeds.shape[1] == 1 or not can_read(positions):
        return False
    return len(embeds) == 1 and (mask is None or mask.all()) and _restarts(positions, embeds) is not None


def _samples(
    model: Any, forward: object, of_attention: PackedMask, restarts: PackedMask | None, options: Mapping[str, Any]
) -> PackedMask | None:
    """Those to set apart by gaps, if any."""
    samples, given = restarts, options.get("cu_seq_lens_q")
    if given is not None:
        if options.get("seq_idx") is not None and _has_kernels_for_bounds(of_attention.device):
            return None
        if _agree(given, of_attention):  # the caller says that a jump starts a sample too
            samples = PackedMask(of_attention.bounds)
        elif restarts is not None and not _agree(given, restarts):
            note_refusal("packed_attention", Refusal("unsupported", "cu_seq_lens_q", "disagrees with the position ids"))
            return None
    if samples is None:
        return None
    layers = [layer for layer in model.layers if hasattr(layer, "linear_attn")]
    if refusal := why_no_lazy_mask(layers, "linear_attn", forward):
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
