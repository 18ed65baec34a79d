"""ms-swift sets methods of its own on each adapter, the tower, the text model and the class that joins them.

Any of those would keep `lora`, `compact` and `generate` out. Most of the time they change no result, and here is when.
This can go once ms-swift sets them only for the runs that need them.
"""

import sys
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from accel._internal import POLICIES, code_objects
from accel.patches.fingerprints import FINGERPRINTS
from accel.plugin import Patch, recognise, trust

ADAPTERS, QWEN, PATCHER = "swift.tuners.peft", "swift.model.models.qwen", "swift.model.patcher"


def _defined_in(function: FunctionType, name: str) -> CodeType:
    return next(code for code in code_objects(function.__code__) if code.co_name == name)


def _see_through_adapters(module: ModuleType) -> None:
    """The wrapper moves an adapter's input to its device. A fusion takes only adapters that are on the input's."""
    wrapper = recognise(module, "keep_device_forward", FINGERPRINTS["ms-swift keep_device_forward"])
    trust(wrapper.__code__, under=POLICIES, unwrap=lambda method: method.__self__.forward_origin)


def _see_through_frozen_tower(module: ModuleType) -> None:
    """The wrapper turns autograd off if neither a weight nor an input needs it."""
    maker = recognise(module, "patch_frozen_module", FINGERPRINTS["ms-swift patch_frozen_module"])
    wrapper = _defined_in(maker, "frozen_forward")
    trust(wrapper, under=POLICIES, unwrap=lambda method: method.__self__._swift_frozen_module_forward)


def _see_through_qwen3_vl(module: ModuleType) -> None:
    body = recognise(module, "_compat_qwen3_vl_mixed_data", FINGERPRINTS["ms-swift mixed data"])
    tower = recognise(module, "_patch_qwen3_vl_vision_kwargs", FINGERPRINTS["ms-swift vision kwargs"])
    deepstack = recognise(module, "_patch_deepstack_process", FINGERPRINTS["ms-swift deepstack"])
    trust(_defined_in(body, "forward"), under=POLICIES, unwrap=partial(_beneath_the_body, module))
    trust(_defined_in(tower, "forward"), under=POLICIES, unwrap=_beneath_the_tower)
    trust(_defined_in(deepstack, "_deepstack_process"), under=POLICIES, unwrap=_stock_deepstack)


def _beneath_the_body(module: ModuleType, method: Any) -> object:
    return None if module.is_deepspeed_enabled() else method.__self__.origin_forward


def _beneath_the_tower(function: Any) -> object:
    """The wrapper drops the keywords that are meant for the text model's attention."""
    return function.__closure__[0].cell_contents


def _stock_deepstack(method: Any) -> object:
    """ms-swift's differs only in taking this rank's share of the features, under sequence parallelism."""
    parallel = getattr(sys.modules.get("swift.sequence_parallel"), "sequence_parallel", None)
    if (getattr(parallel, "world_size", None) or 1) > 1:
        return None
    return MethodType(type(method.__self__)._deepstack_process, method.__self__)


PATCHES = [
    *(Patch(name, ADAPTERS, _see_through_adapters) for name in ("lora", "compact", "decode_graph")),
    *(Patch(name, QWEN, _see_through_qwen3_vl) for name in ("compact", "generate")),
    Patch("compact", PATCHER, _see_through_frozen_tower),
]
