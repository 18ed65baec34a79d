"""Callees that several fusions skip. Each is recognised when patching, and confirmed again at each call."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from accel._splicing._bare import Bypassed
from accel._splicing._skipped import Skipped
from accel._splicing._source import recognise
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
