"""Attention by a backend's own kernel, for the calls where it has one that beats SDPA.

This can go once PyTorch's SDPA is the fastest call on every device.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from accel._internal import autocast
from accel.ops._attention import attention, is_served
from accel.patches.transformers.attention_guards import SdpaGuard
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import is_offered, reroute


def _attend(
    sdpa: SdpaGuard, interface: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any
) -> Any:
    offered = isinstance(q, Tensor) and is_offered("attention", q.device)  # torch.fx passes proxies
    if offered and sdpa.is_plain("attention", interface, options) and _asks_no_more(rest, options):
        q, k, v = autocast(q, k, v)  # which SDPA would do next, so it is not wasted if no kernel serves
        mask = rest[0] if rest else options["attention_mask"]
        args = _as_sdpa_gets_them(layer, q, k, v, mask, options)
        if args and is_served(*args):
            return attention(*args).transpose(1, 2).contiguous(), None
    return interface(layer, q, k, v, *rest, **options)


def _asks_no_more(rest: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether the call has a mask or None, and nothing that the op would leave out."""
    if len(rest) + ("attention_mask" in options) != 1:
        return False
    return not options.get("dropout") and not options.get("output_attentions") and options.get("head_mask") is None


def _as_sdpa_gets_them(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Mapping[str, Any]
) -> tuple[Any, ...] | None:
    """The op's arguments, by transformers' rules. None where those differ between its releases."""
    queries = q.shape[2]
    causal, scale = options.get("is_causal"), options.get("scaling")
    if queries == 1 or mask is not None:
        if causal:
            return None
        causal = False
    elif causal is None:
        causal = getattr(layer, "is_causal", True)
    if causal and k.shape[2] > queries:  # the prefill of a static cache, whose later places are empty
        k, v = k[:, :, :queries], v[:, :, :queries]
    if scale is None:
        scale = q.shape[3] ** -0.5
    return q, k, v, mask, scale, bool(causal)


def _reroute(model: Modeling, part: str) -> None:
    reroute(model.module, model.forward(part), {"attention_interface": partial(_attend, SdpaGuard())})


_PARTS = "attention", "vision_attention"
PATCHES = [*per_family("attention", _reroute, parts=_PARTS, ops=("attention",), label="attention")]
