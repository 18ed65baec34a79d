"""Callees that several fusions skip. Each is recognised when patching, and confirmed again at each call."""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from accel._models._families import Family
from accel._splicing._bare import Bypassed
from accel._splicing._skipped import Skipped
from accel._splicing._source import is_upstreams, recognise
from accel._splicing._splice import calls
from accel.patches.fingerprints import FINGERPRINTS

IsSdpa = Callable[[Any, Mapping[str, Any]], bool]


def recognise_rotate_half(module: ModuleType) -> None:
    recognise(module, "rotate_half", FINGERPRINTS["rotate_half"])


def stock_silus() -> tuple[Bypassed, ...]:
    activations = sys.modules["transformers.activations"]
    recognise(activations, "SiLUActivation.forward", FINGERPRINTS["SiLUActivation.forward"])
    return Bypassed(activations.SiLUActivation), Bypassed(nn.SiLU)


def sdpa_guard() -> IsSdpa:
    """Tells whether an attention function is transformers' plain call of PyTorch's, and is asked for nothing more."""
    home = sys.modules["transformers.integrations.sdpa_attention"]
    return partial(_is_stock_sdpa, home, Skipped("transformers", (home, "sdpa_attention_forward")))


def _is_stock_sdpa(home: Any, skipped: Skipped, interface: Any, options: Mapping[str, Any]) -> bool:
    if interface is not home.sdpa_attention_forward or skipped.steps_aside("sdpa_attention_forward"):
        return False
    return options.get("position_bias") is None and options.get("softcap") is None


class AttentionGuard:
    """For a fusion that goes around both the mask and the attention function of a modelling `module`."""

    def __init__(self, module: ModuleType) -> None:
        self.module: Any = module
        masks, sdpa = sys.modules["transformers.masking_utils"], sys.modules["transformers.integrations.sdpa_attention"]
        self.registered = Skipped(
            "transformers", (sdpa, "sdpa_attention_forward"), (masks, "sdpa_mask"), (masks, "eager_mask")
        )

    def objection(self, name: str, fusion: str) -> str | None:
        """`name` is the implementation's."""
        masks = sys.modules["transformers.masking_utils"]
        attend, build_mask = self.module.ALL_ATTENTION_FUNCTIONS.get(name), masks.ALL_MASK_ATTENTION_FUNCTIONS.get(name)
        if name == "eager":
            is_stock = attend is None and build_mask is masks.eager_mask
        elif name == "sdpa":
            sdpa = sys.modules["transformers.integrations.sdpa_attention"]
            is_stock = attend is sdpa.sdpa_attention_forward and build_mask is masks.sdpa_mask
        else:
            flash = importlib.import_module("transformers.integrations.flash_attention")
            is_stock = attend is flash.flash_attention_forward and build_mask is masks.flash_attention_mask
            # Libraries for sequence parallelism replace the second.
            functions = attend, flash._flash_attention_forward, build_mask
            is_stock = is_stock and all(is_upstreams(function, "transformers") for function in functions)
        if not is_stock or self.registered.steps_aside(fusion):
            return f"the attention implementation {name!r} is not stock's SDPA, eager or FlashAttention"
        return None


def text_model_call(family: Family, module: ModuleType) -> tuple[str, str]:
    """The function that calls the text model, and the callee there."""
    path, callee = f"{family.name('body', module)}.forward", "self.language_model(**)"
    return (path, callee) if calls(module, path, callee) else (f"{family.head}.forward", "self.model(**)")
