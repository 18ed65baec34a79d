"""The first lines of a status: what ran fused, what did not, and what to change."""

import collections
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from accel._api import _seen
from accel._decode._graph import GRAPHS
from accel._models._families import FAMILIES
from accel._registry._options import NOT_ASKED_FOR
from accel._support._text import printable

if TYPE_CHECKING:
    from accel._api._status import PatchStatus, Status

_MOST_REASONS = 4
_WORTH_COMPACTING = 0.1  # of the tokens
# What users call the ops. A plugin's go by their names.
_WORK = {
    "norms": ("rms_norm", "add_rms_norm", "add_layer_norm", "zero_centred_rms_norm", "add_zero_centred_rms_norm"),
    "gated norms": ("gated_rms_norm",),
    "rotary": ("rotary_mul", "rotary_qk", "norm_rotary_qk", "zero_centred_norm_rotary_qk"),
    "SwiGLU": ("swiglu", "linear_swiglu"),
    "attention": ("attention", "varlen_attention", "prefix_attention"),
    "matmuls": ("linear", "linear_qkv", "linear_gelu"),
    "LoRA": ("lora_linear", "lora_down", "lora_down_grad", "dropout_mask"),
    "decode attention": ("decode_attention",),
    "the loss": ("cross_entropy", "linear_cross_entropy"),
}
_CAN_COMPACT = {family.module for family in FAMILIES if "compact" in family.patches}
_WORK_OF = {op: work for work, ops in _WORK.items() for op in ops}


def summary(status: "Status", *, never_ran: bool = True) -> list[str]:
    own = _patches_in_use(status)
    idle = dict.fromkeys(patch.name for patch in own if patch.has_run is False and never_ran)
    reasons = list(dict.fromkeys(_reasons(status, own)))
    if len(reasons) > _MOST_REASONS + 1:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more"]
    entries = {
        "Model": [", ".join(map(_described, status.models)) or _why_no_model(status)],
        "Fused": list(_fused(status)),
        "Decoding": [str(status.decoding)] if status.decoding.eager_steps else [],
        "Compact": [str(status.compact)] if status.compact.tokens else [],
        "Not fused": reasons,
        "Never ran": [", ".join(idle)] if idle else [],
        "To gain most": [status.advice] if status.advice else [],
    }
    lines = []
    for label, texts in entries.items():
        for index, text in enumerate(texts):
            start = f"{label * (index == 0):14}"
            lines += textwrap.wrap(printable(text), 112, initial_indent=start, subsequent_indent=" " * 16)
    return lines


def _described(model: _seen.Model) -> str:
    family = model.module.rpartition(".")[2].removeprefix("modeling_")
    return f"{family} in {model.dtype} on {model.device}" if model.device else f"{family}, {model.dtype}"


def _why_no_model(status: "Status") -> str:
    if any(patch.state == "applied" and patch.module.startswith("vllm") for patch in status.patches):
        return "vLLM is patched"
    if all(patch.state == "skipped" for patch in status.patches):
        return f"nothing is patched: {status.patches[0].reason}" if status.patches else "nothing is patched"
    return "no patched model has run"


def _fused(status: "Status") -> Iterator[str]:
    work: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for kernel in status.kernels:
        if kernel.calls:
            work[kernel.device, kernel.backend][_WORK_OF.get(kernel.op, kernel.op)] += kernel.calls
    for (device, backend), calls in work.items():
        yield f"{', '.join(calls)}, by the {backend} backend on {device} (calls: {calls.total()})"


def _patches_in_use(status: "Status") -> list["PatchStatus"]:
    """Those of the families that have run, and of the other libraries that are loaded."""
    used = {model.module for model in status.models}
    loaded = (patch for patch in status.patches if patch.state != "pending" and patch.name != "status")
    own = [p for p in loaded if p.module in used or (used and not p.module.startswith("transformers.models."))]
    # One library takes the loss, the model's or a trainer's. That the others have not is no news.
    takers = {p.module.partition(".")[0] for p in own if p.name == "fused_loss" and p.has_run}
    return [p for p in own if p.name != "fused_loss" or not takers or p.module.partition(".")[0] in takers]


def _reasons(status: "Status", own: list["PatchStatus"]) -> Iterator[str]:
    yield from (f"the plugin {plugin.name} is broken: {plugin.reason}" for plugin in status.broken_plugins)
    names: dict[str, dict[str, None]] = {}
    for patch in own:
        if patch.reason and not patch.reason.startswith(NOT_ASKED_FOR):
            names.setdefault(patch.reason, {})[patch.name] = None
    for fallback in status.fallbacks:
        names.setdefault(fallback.reason, {})[fallback.name] = None
    yield from (f"{', '.join(alike)}: {reason}" for reason, alike in names.items())


def advice(status: "Status") -> str:
    """The first of these that applies. They stand in the order of their usual gain."""
    own, devices = _patches_in_use(status), {model.device.partition(":")[0] for model in status.models}
    not_asked_for = {patch.name for patch in own if patch.reason.startswith(NOT_ASKED_FOR) and patch.state == "skipped"}
    fallbacks = {fallback.name: fallback.reason for fallback in status.fallbacks}
    for backend in status.backends:
        if backend.device_type in devices and backend.state == "unavailable":
            return f"No kernel can run on {backend.device_type}, since {backend.reason}. Mend that first."
    for name in ("generate", "decode_graph"):
        if name in fallbacks and not devices.isdisjoint(GRAPHS):
            return f"generate is several times as fast from a graph. A call had none, since {fallbacks[name]}."
    if "compact" in not_asked_for and any(model.module in _CAN_COMPACT for model in status.models):
        padding, repeated = _seen.waste()
        if padding + repeated >= _WORTH_COMPACTING:
            shares = [f"{padding:.0%} of the tokens were padding"] if padding >= 0.005 else []
            shares += [f"{repeated:.0%} of the tokens repeated another row's beginning"] if repeated >= 0.005 else []
            return f"In the latest batches {' and '.join(shares)}. compact=True skips them."
    if "compact" in fallbacks:
        return f"compact=True did less than it could, since {fallbacks['compact']}."
    if "outside autocast" in fallbacks.get("lora", "") and any(p.name == "loss" and p.has_run for p in own):
        return "LoRA is fused under autocast, such as a trainer's bf16=True, or with adapters in the model's dtype."
    if "fused_loss" in not_asked_for and any(patch.name == "loss" and patch.has_run for patch in own):
        return "The loss was taken from the full logits. fused_loss=True builds those of the labelled tokens alone."
    if any("hooked" in reason for reason in fallbacks.values()):
        return "Remove the hooks that you do not need, since a fusion steps aside for each."
    return ""
