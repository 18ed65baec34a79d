"""For the fast paths that rely on every module of a model: `compact`, and the replay of a step."""

import functools
from typing import Any

from torch import nn

from accel._internal import (
    PLAIN_TYPES,
    Policy,
    author_of,
    is_container,
    is_trusted,
    trusted_base,
    why_not_all_tolerated,
    why_not_dense,
)
from accel.plugin import Bypassed, Refusal

_bypassed = functools.cache(Bypassed)
# These only say where a weight's values lie, or how they are packed. Others may quantise the activations of a batch.
_PASSIVE_WEIGHTS = ("DTensor", "FlatParameter", "Params4bit")


def why_noisy(model: nn.Module) -> Refusal | None:
    """Then equal inputs do not give equal outputs."""
    if any(isinstance(each, nn.modules.dropout._DropoutNd) and each.training and each.p for each in model.modules()):
        return Refusal("unsupported", "dropout", "gives each row its own noise")
    return None


def why_not_known(model: nn.Module, policy: Policy, but: object = None) -> Refusal | None:
    """Each module must be of a trusted class, run that class's stock code, and hold nothing that runs other code."""
    if refusal := why_not_all_tolerated(model, policy, but):
        return refusal
    for module in model.modules():
        if refusal := _why_not_its_holdings(module, policy):
            return refusal
    return why_not_stock_code(one_of_each_class(model, policy))


def one_of_each_class(model: nn.Module, policy: Policy) -> list[tuple[Bypassed, nn.Module]]:
    """With the code that it runs. Classes that are trusted for `compact` alone are wrappers, or launch a kernel."""
    modules = {(type(each), "forward" in vars(each)): each for each in model.modules() if not is_container(each)}
    bases = [(trusted_base(type(module), "replay"), module) for module in modules.values()]
    return [(_bypassed(base, policy=policy), module) for base, module in bases if base]


def why_not_stock_code(modules: list[tuple[Bypassed, nn.Module]]) -> Refusal | None:
    return next(filter(None, (stock.code.why_not_stock(module) for stock, module in modules)), None)


def _why_not_its_holdings(module: Any, policy: Policy) -> Refusal | None:
    own = vars(module)
    for variant in own.get("lora_variant", {}).values():  # PEFT's layer leaves its arithmetic to this
        if not is_trusted(type(variant), policy):
            return Refusal("unsupported", type(variant).__name__, "is a variant of LoRA that accel has not confirmed")
    if "act_fn" in own:  # so it is no module
        return Refusal("replaced", "act_fn", f"is a function from {author_of(own['act_fn'])}")
    for name, weight in module._parameters.items():
        if weight is not None and type(weight) not in PLAIN_TYPES and type(weight).__name__ not in _PASSIVE_WEIGHTS:
            return why_not_dense(f"{type(module).__name__}.{name}", weight)
    return None
