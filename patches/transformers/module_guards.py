"""For the fast paths that rely on every module of a model: `compact`, and the replay of a step."""

import functools
from typing import Any, Literal

from torch import Tensor, nn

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
from accel.patches.quantised import why_not_its_settings
from accel.plugin import Bypassed, Refusal

_bypassed = functools.cache(Bypassed)


def why_noisy(model: nn.Module) -> Refusal | None:
    """Then equal inputs do not give equal outputs."""
    if any(isinstance(each, nn.modules.dropout._DropoutNd) and each.training and each.p for each in model.modules()):
        return Refusal(
            "unsupported",
            "dropout",
            "is active, so equal tokens give different results (set it to 0, or call model.eval())",
        )
    return None


def why_not_known(
    model: nn.Module, policy: Literal["replay", "reshape"], but: object = None, *, drops_tokens: bool = True
) -> Refusal | None:
    """Each module must be of a trusted class, run that class's stock code, and hold nothing that runs other code.

    To reshape is also to leave tokens out, such as padding or finished rows. Without `drops_tokens`, only repeats go.
    """
    if refusal := why_not_all_tolerated(model, policy, but):
        return refusal
    for module in model.modules():
        if refusal := _why_not_its_holdings(module, policy) or why_not_its_settings(module, policy):
            return refusal
    if policy == "reshape" and drops_tokens and (refusal := why_every_token_counts(model)):
        return refusal
    return why_not_stock_code(one_of_each_class(model, policy))


def why_every_token_counts(model: nn.Module) -> Refusal | None:
    """A quantised layer may take a maximum over the batch, so that a token's result depends on all the others."""
    return next(filter(None, (why_not_its_settings(module, "fewer tokens") for module in model.modules())), None)


def why_not_a_known_tensor(name: str, tensor: Tensor, policy: Policy) -> Refusal | None:
    """It must be plain, or of a trusted class. Any other class can run code of its own in each operator."""
    if type(tensor) not in PLAIN_TYPES and is_trusted(type(tensor), policy):
        return None
    return why_not_dense(name, tensor)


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
            return Refusal("unsupported", type(variant).__name__, "is a variant of LoRA that accel does not support")
    if "act_fn" in own:  # so it is no module
        return Refusal("replaced", "act_fn", f"has been replaced by a function from {author_of(own['act_fn'])}")
    for name, weight in module._parameters.items():
        if weight is not None and type(weight) not in PLAIN_TYPES and not is_trusted(type(weight), policy):
            return why_not_dense(f"{type(module).__name__}.{name}", weight)
    return None
