"""Liger's forward for a whole model, with its own fused loss. All of it runs, so it needs no fingerprint.

It gets what `generate` and `compact` add to the stock forward. The patches of the loss have nothing to do there.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

from accel._internal import FAMILIES, Family, declare_dependencies, know, locate
from accel.patches.transformers.calls import labelled
from accel.patches.transformers.compact.text import compacted_call
from accel.patches.transformers.generate.loop import text_model_of
from accel.plugin import Patch, Refusal, note_refusal, reroute, rewrite

_FORWARDS = {  # by model type, which is also the name of Liger's file
    **dict.fromkeys(["llama", "qwen2", "qwen3", "qwen3_moe"], "lce_forward"),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], "lce_forward"),
    "qwen3_5": "lce_forward_for_multimodal",
    "qwen3_5_moe": "lce_forward_conditional_generation",
}
_OWN_LOSS = Refusal("absent", "the model's forward", "has been replaced by Liger's, which has its own fused loss")


def _reroute_the_call(family: Family, path: str, module: ModuleType) -> None:
    reroute(module, path, {"self.model(**)": partial(_text_model, family.module)})


def _text_model(family_module: str, model: Any, /, **inputs: Any) -> Any:
    """One helper for both patches, since each needs the model itself. Each does nothing while it is off."""
    call = compacted_call(model, **inputs)
    return call.run() if call else text_model_of(family_module, model, **inputs)


def _enter_the_labels(path: str, module: ModuleType) -> None:
    variables = locate(module, path).__code__.co_varnames  # which differ between releases
    options = "kwargs" if "kwargs" in variables else "{}"
    keep = "logits_to_keep" if "logits_to_keep" in variables else "0"
    template = f"with labelled(labels, {options}, {keep}): ..."
    rewrite(module, path, template=template, helpers={"labelled": _labelled})


def _labelled(labels: Any, options: Mapping[str, Any], logits_to_keep: Any) -> AbstractContextManager[None]:
    """Unlike stock, Liger takes a loss from shifted labels alone."""
    shifted = options.get("shift_labels")
    return labelled(shifted if labels is None else labels, shifted, options.get("ignore_index", -100), logits_to_keep)


def _say_whose_loss(path: str, module: ModuleType) -> None:
    note = partial(note_refusal, "fused_loss", _OWN_LOSS)
    rewrite(module, path, template="note_own_loss()\n...", helpers={"note_own_loss": note})


def _patches(family: Family) -> Iterator[Patch]:
    module, path = f"liger_kernel.transformers.model.{family.model_type}", _FORWARDS[family.model_type]
    know(f"{module}:{path}", None, stands_for=[f"{family.module}:{family.head}.forward"], under=())
    yield Patch("fused_loss", module, partial(_say_whose_loss, path))
    yield Patch("compact", module, partial(_enter_the_labels, path))
    if not family.vision:  # or else the text model is called further in
        yield from (Patch(name, module, partial(_reroute_the_call, family, path)) for name in ("generate", "compact"))


declare_dependencies("liger_kernel", "transformers")  # whose decorators these forwards have
PATCHES = [patch for family in FAMILIES if family.model_type in _FORWARDS for patch in _patches(family)]
