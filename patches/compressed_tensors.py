"""The wrappers that compressed-tensors leaves on a model's modules, once it has expanded their weights.

They would keep `compact`, graphs and some fusions out. This can go once it takes off those that do nothing.
"""

from collections.abc import Collection
from functools import partial
from types import CodeType, MethodType, ModuleType
from typing import Any

import torch

from accel._internal import POLICIES, Groundwork, code_objects
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.libraries import BLIND_TO_SHAPES
from accel.patches.transformers.watching import if_possible
from accel.plugin import recognise, trust


def _wrapper(module: ModuleType, maker: str, known: Collection[str], name: str) -> CodeType:
    function = recognise(module, maker, known)
    return next(code for code in code_objects(function.__code__) if code.co_name == name)


def _see_through_rounding(module: ModuleType) -> None:
    """The wrapper may round what goes in and out. `quantised.py` reads from the layer's scheme whether it does."""
    known = FINGERPRINTS["compressed-tensors set_forward_quantized"]
    wrapper = _wrapper(module, "set_forward_quantized", known, "quantized_forward")
    trust(wrapper, under=["replay", *BLIND_TO_SHAPES], cause="quantised", unwrap=_forward_of_the_class)


def _forward_of_the_class(wrapper: Any) -> object:
    return MethodType(type(wrapper.__self__).forward, wrapper.__self__)


def _see_through_offloading(module: ModuleType) -> None:
    """From 0.19, expanding a model sets each module up for offloading, even if all stay where they are."""
    wrapper = _wrapper(module, "offload_module", FINGERPRINTS["compressed-tensors offload_module"], "forward")
    trust(wrapper, under=POLICIES, cause="sharded", unwrap=_if_nothing_moves)


def _if_nothing_moves(wrapper: Any) -> object:
    """A module that has the wrapper and no tensors is a block of a device map, whose inputs do move."""
    module = wrapper.__self__
    tables = module._parameters, module._buffers
    if not all(hasattr(table, "offloaded_values") for table in tables):
        return None
    devices = {each.device for table in tables for each in table.offloaded_values.values() if each is not None}
    stays = devices == {torch.device(table.onload_device) for table in tables}
    return MethodType(module._original_forward_func, module) if stays else None


_WRAPPERS = {
    "compressed_tensors.quantization.lifecycle.forward": _see_through_rounding,
    "compressed_tensors.offload.module": _see_through_offloading,
}
PATCHES = [Groundwork("compressed_tensors", module, partial(if_possible, see)) for module, see in _WRAPPERS.items()]
