"""ms-swift sets methods of its own on each adapter, the tower, the text model and the class that joins them.

Any of those would keep `lora`, `compact` and `generate` out. Most of the time they change no result, and here is when.
This can go once ms-swift sets them only for the runs that need them.
"""

import ast
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from accel._internal import POLICIES, code_objects, definition, nodes, require_statements, statements
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.trainers.ms_swift_deepspeed import lead_to_compact
from accel.patches.trainers.releases import MS_SWIFT
from accel.plugin import Patch, Refusal, Unavailable, recognise, trust

ADAPTERS, QWEN, PATCHER = "swift.tuners.peft", "swift.model.models.qwen", "swift.model.patcher"


def _defined_in(function: FunctionType, name: str) -> CodeType:
    return next(code for code in code_objects(function.__code__) if code.co_name == name)


def _see_through_adapters(module: ModuleType) -> None:
    """The wrapper moves an adapter's input to its device. A fusion takes only adapters that are on the input's."""
    wrapper = recognise(module, "keep_device_forward", FINGERPRINTS["ms-swift keep_device_forward"])
    trust(wrapper.__code__, under=POLICIES, unwrap=lambda method: method.__self__.forward_origin)


def _see_through_frozen_tower(module: ModuleType) -> None:
    """The wrapper turns autograd off if neither a weight nor an input needs it."""
    if not hasattr(module, "patch_frozen_module"):
        raise Unavailable(Refusal("absent", "this ms-swift", "does not wrap a frozen vision encoder"))
    maker = recognise(module, "patch_frozen_module", FINGERPRINTS["ms-swift patch_frozen_module"])
    wrapper = _defined_in(maker, "frozen_forward")
    trust(wrapper, under=POLICIES, unwrap=lambda method: method.__self__._swift_frozen_module_forward)


def _see_through_qwen3_vl(module: ModuleType) -> None:
    body = require_statements(module, "_compat_qwen3_vl_mixed_data", "model.origin_forward = model.forward")
    _require_handing_on(body)
    trust(_defined_in(body, "forward"), under=POLICIES, unwrap=partial(_beneath_the_body, module))
    deepstack = recognise(module, "_patch_deepstack_process", FINGERPRINTS["ms-swift deepstack"])
    trust(_defined_in(deepstack, "_deepstack_process"), under=POLICIES, unwrap=_stock_deepstack)
    if hasattr(module, "_patch_qwen3_vl_vision_kwargs"):  # since 4.5.3
        tower = recognise(module, "_patch_qwen3_vl_vision_kwargs", FINGERPRINTS["ms-swift vision kwargs"])
        trust(_defined_in(tower, "forward"), under=POLICIES, unwrap=_beneath_the_tower)


def _require_handing_on(maker: FunctionType) -> None:
    """Without DeepSpeed, its forward at once hands each argument on by name. The rest of it does not matter then."""
    inner = [node for node in ast.walk(definition(maker)) if isinstance(node, ast.FunctionDef)]
    forward = next(node for node in inner if node.name == "forward")
    passed = "".join(f"{each.arg}={each.arg}, " for each in (*forward.args.args[1:], *forward.args.kwonlyargs))
    found = nodes(forward, f"if not is_deepspeed_enabled(): return self.origin_forward({passed}**kwargs)")
    defaults = {ast.unparse(each) for each in (*forward.args.defaults, *forward.args.kw_defaults) if each}
    if found != statements(forward)[:1] or defaults - {"None"}:
        raise Unavailable(Refusal("replaced", maker.__name__, "has a forward that does more than call the model's own"))


def _compact_under_deepspeed(module: ModuleType) -> None:
    lead_to_compact(module)
    _see_through_qwen3_vl(module)  # once more, since the forwards that are made from now on have other code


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


def _patches(module: str, apply: Callable[[ModuleType], None], *names: str) -> list[Patch]:
    return [Patch(name, module, apply, tested_with=MS_SWIFT, without=f"{name} falls back") for name in names]


PATCHES = [
    *_patches(ADAPTERS, _see_through_adapters, "lora", "compact", "decode_graph"),
    *_patches(QWEN, _see_through_qwen3_vl, "compact", "generate"),
    Patch(
        "compact", QWEN, _compact_under_deepspeed, tested_with=MS_SWIFT, without="compact has no effect under DeepSpeed"
    ),
    *_patches(PATCHER, _see_through_frozen_tower, "compact"),
]
