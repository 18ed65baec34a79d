"""What is attached to a module, and what of that each kind of fast path tolerates.

bypass     The module is not called: a fusion computes its result, or reads its weights.
replay     Its launches are replayed from a graph, without gradients, and none of its Python runs.
reshape    It is called on tokens in another shape than the batch's.
lazy mask  It is given an attention mask that is built only if it is read, and accel's code in it must be the reader.
relay      It only hands such a mask on.
repeat     It is called once more than stock would call it, and that result is dropped.
"""

from collections.abc import Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as all_modules

from accel._guards._code import SkippedCode, known_code
from accel._guards._decorators import beneath_decorators
from accel._guards._replacements import place_of
from accel._guards._trust import (
    Policy,
    author_of,
    beneath_wrappers,
    is_own,
    is_trusted,
    layers_of,
    no_such_policy,
    own_packages,
    package_of,
    trust_in,
)
from accel._report._refusal import Refusal

Kind = Literal["forward hook", "keyword hook", "backward hook", "wrapper", "__call__", "compiled forward"]

# What each policy falls back for, unless the table trusts it.
MINDS: dict[Policy, set[Kind]] = {
    # A compiled forward computes what the stock one does, so that may be skipped too.
    "bypass": {"forward hook", "keyword hook", "backward hook", "wrapper", "__call__"},
    # There is no backward.
    "replay": {"forward hook", "keyword hook", "wrapper", "__call__", "compiled forward"},
    # Any of them may expect the batch's shape, and the compiler would start anew for each length.
    "reshape": {"forward hook", "keyword hook", "backward hook", "wrapper", "__call__", "compiled forward"},
    # The mask is passed by keyword, so other hooks never see it. A wrapper may go around accel's code.
    "lazy mask": {"keyword hook", "wrapper", "compiled forward"},
    # A wrapper that reads the mask gets it built.
    "relay": {"keyword hook", "compiled forward"},
    # Any of them may keep count.
    "repeat": {"forward hook", "keyword hook", "wrapper", "__call__"},
}
_IN_WORDS = {"keyword hook": "forward hook (with_kwargs=True)", "__call__": "custom __call__"}
_METHODS = (FunctionType, staticmethod, classmethod)


class Attachment(NamedTuple):
    kind: Kind
    code: object


def attachments(module: Any) -> Iterator[Attachment]:
    """All that a call of the module would run besides the `forward` of its class."""
    if _is_compiled(module):
        yield Attachment("compiled forward", None)
    for owner, prefix in [(module, "_"), (all_modules, "_global_")]:
        for name in ("forward_pre_hooks", "forward_hooks"):
            with_keywords = getattr(owner, f"{prefix}{name}_with_kwargs", ())
            for key, hook in getattr(owner, prefix + name).items():
                yield Attachment("keyword hook" if key in with_keywords else "forward hook", hook)
        for name in ("backward_pre_hooks", "backward_hooks"):
            for hook in getattr(owner, prefix + name).values():
                yield Attachment("backward hook", hook)
    if "forward" in vars(module) and not is_own(module, "forward", module.forward):
        yield Attachment("wrapper", module.forward)
    if type(module).__call__ is not nn.Module._wrapped_call_impl:
        yield Attachment("__call__", type(module).__call__)
    if type(module)._call_impl.__globals__["__name__"] != nn.Module.__module__:
        yield Attachment("__call__", type(module)._call_impl)


def _is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _may_be_hooked(module: Any) -> bool:
    """The quick test, which runs several times in each layer for each token that is decoded."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module._wrapped_call_impl
        or type(module)._call_impl.__globals__["__name__"] != nn.Module.__module__
    )


def why_not_tolerated(module: nn.Module, policy: Policy, name: str = "") -> Refusal | None:
    """Checks a module for a hook, wrapper or compiled forward that rules out a kind of fast path.

    Args:
        module: The module to inspect. Its submodules are not inspected.
        policy: The kind of fast path, such as `"bypass"` or `"replay"`. docs/internals/plugins.md lists the policies
            and what each one tolerates.
        name: The subject of the refusal. The default is the name of the module's class.

    Returns:
        A refusal for the first such finding that `trust` has not declared harmless, or None.

    Raises:
        ValueError: If the policy is unknown.
    """
    minds = MINDS.get(policy) or no_such_policy(policy)
    if not (_may_be_hooked(module) or ("compiled forward" in minds and _is_compiled(module))):
        return None
    name = name or type(module).__name__
    if is_dynamo_compiling():  # which cannot follow the inspection
        return Refusal("hooked", name, "has a hook or wrapper")
    for kind, code in attachments(module):
        if kind not in minds:
            continue
        if kind == "compiled forward":
            return Refusal("compiling", name, "is compiled")
        if kind == "wrapper":
            method = beneath_wrappers(module, "forward", policy)
            if is_own(module, "forward", method):
                continue
            if theirs := _known_on(module, "forward", method, policy):
                if refusal := theirs.why_not_stock(module):
                    return refusal
                continue
        elif is_trusted(code, policy) or is_trusted(code := beneath_decorators(code), policy):
            continue
        entry = trust_in(code)
        predicate = f"has a {_IN_WORDS.get(kind, kind)} from {author_of(code)}"
        return Refusal(entry.cause if entry else "hooked", name, predicate)
    return None


def stands_for_its_own(instance: object, name: str, policy: Policy) -> bool:
    """Whether a method that is set on an instance is, beneath trusted wrappers, its class's or a known replacement."""
    method = beneath_wrappers(instance, name, policy)
    if is_own(instance, name, method):
        return True
    theirs = _known_on(instance, name, method, "reshape")  # which asks only that it be the code that accel knows
    return theirs is not None and theirs.why_not_stock() is None


def _known_on(instance: object, name: str, method: Any, policy: Policy) -> SkippedCode | None:
    if getattr(method, "__self__", None) is not instance:
        return None
    return known_code(getattr(method, "__func__", None), place_of(definer_of(type(instance), name), name), policy)


def definer_of(kind: type, name: str = "forward") -> type:
    """The class from which `kind` has the method."""
    return next((each for each in kind.__mro__ if name in vars(each)), kind)


def why_not_all_tolerated(model: nn.Module, policy: Policy, but: object = None) -> Refusal | None:
    """Likewise for all modules of a model, and each must also be of a class that is trusted under the policy."""
    confirmed: set[type] = set()
    for path, module in model.named_modules():
        kind = type(module)
        if is_container(module) and "forward" not in vars(module):  # so it is never called
            continue
        if refusal := None if module is but else why_not_tolerated(module, policy, path):
            return refusal
        if refusal := None if kind in confirmed or is_container(module) else why_not_trusted(kind, policy):
            return refusal
        confirmed.add(kind)
    return None


def is_container(module: nn.Module) -> bool:
    """Its class has no code to run."""
    return type(module).forward is nn.Module.forward


def why_not_trusted(kind: Any, policy: Policy) -> Refusal | None:
    base = trusted_base(kind, policy)
    if base is None:
        return Refusal("unsupported", f"{kind.__module__}.{kind.__name__}", "is a class that accel does not know")
    for function in layers_of(kind.forward):
        if code := known_code(function, place_of(base, "forward"), policy):
            return code.why_not_stock() or why_computed(kind, base)
        if package_of(function) not in own_packages(package_of(base)):
            return Refusal("replaced", f"{kind.__name__}.forward", f"has been replaced by {author_of(function)}")
    return why_computed(kind, base)


def why_computed(kind: type, base: type) -> Refusal | None:
    """Whether a subclass computes a weight each time that it is read, as `torch.nn.utils.parametrize` has it do.

    A read may then draw random numbers or change state, so only stock's statements may make one, and no guard.
    """
    if kind is base or not (name := _computed_by(kind, base)):
        return None
    return Refusal("unsupported", kind.__name__, f"computes {name} on every access, as a parametrization does")


def _computed_by(kind: type, base: Any) -> str:
    read = {name for each in layers_of(base.forward) if type(each) is FunctionType for name in each.__code__.co_names}
    for added in (vars(each) for each in kind.__mro__ if each not in base.__mro__):
        if "__getattr__" in added or "__getattribute__" in added:
            return "its attributes"
        for name in sorted(added.keys() & read):
            if hasattr(type(added[name]), "__get__") and not isinstance(added[name], _METHODS):
                return f"its {name}"
    return ""


_computed_by._dynamo_marked_constant = True  # type: ignore[attr-defined]


def trusted_base(kind: Any, policy: Policy) -> type | None:
    """The class itself, or the one whose `forward` it inherits, as the subclasses that FSDP2 makes do."""
    return next((base for base in kind.__mro__ if is_trusted(base, policy) and has_forward_of(kind, base)), None)


def has_forward_of(kind: Any, base: Any) -> bool:
    """A base class may decorate the `forward` anew in each subclass."""
    for function in layers_of(getattr(kind, "forward", None)):
        if function is base.forward:
            return True
        if package_of(function) != package_of(base):
            break
    return False
