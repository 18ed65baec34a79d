"""A module may be skipped, or its weights read in its place, only if it is bare."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._dispatch._conditions import PLAIN_TYPES, is_plain
from accel._guards._code import SkippedCode, known_code
from accel._guards._modules import definer_of, why_computed, why_not_tolerated
from accel._guards._recompute import as_in_forward, checkpoint
from accel._guards._replacements import place_of
from accel._guards._trust import Policy
from accel._registry._op import FLOATS
from accel._report._refusal import Refusal


class Bypassed:
    """Describes a class of submodule that a fusion computes without calling it.

    Create it when the patch is applied, and pass it to `why_not_bare` at each call.

    Args:
        kind: The class. Each call checks that its `forward`, and the functions that it calls, have not been replaced.
        *others: The names of further methods to check, which the forward reaches in ways that its code does not show.
        policy: The policy under which a replacement from another library, if accel knows it, counts as stock code.
    """

    def __init__(self, kind: Any, *others: str, policy: Policy = "bypass") -> None:
        self.kind, self.place = kind, place_of(kind, "forward")
        names = [(kind, name) for name in ("forward", *others)]
        self.code = SkippedCode(kind.__module__.partition(".")[0], *names, policy=policy)


LINEAR = Bypassed(nn.Linear)


def why_not_bare(module: Any, *stock: Bypassed) -> Refusal | None:
    """Checks that a submodule is bare, which means that calling it would run only the stock code of its class.

    A module is not bare if it has a hook, a wrapper, a replaced function or a weight that is computed on access. The
    caller must check what the instance holds, such as a setting or a callable. A replacement that accel knows counts as
    stock code. It gives the stock result if its input and weights have the same dtype.

    Args:
        module: The submodule.
        *stock: The classes that it may have, each as a `Bypassed`.

    Returns:
        None if the module is bare, or else the reason why it is not.
    """
    kind = type(module)
    forward = getattr(kind, "forward", None)
    for each in stock:
        if forward is each.kind.forward:
            base, code = each.kind, each.code
        elif not is_dynamo_compiling() and (theirs := known_code(forward, each.place, "bypass")):
            base, code = definer_of(kind), theirs
        else:
            continue
        refusal = why_not_tolerated(module, "bypass")
        if kind is not base:
            refusal = refusal or why_computed(kind, base)
        if not is_dynamo_compiling() and checkpoint.run:
            refusal = as_in_forward("hooks", module, refusal)
        return refusal or code.why_not_stock(module)
    expected = stock[0].kind.__name__ if stock else "any known class"
    return Refusal("unsupported", kind.__name__, f"does not run the forward of {expected}")


def is_bare(module: Any, *stock: Bypassed) -> bool:
    """Returns whether calling a submodule would run only stock code. `why_not_bare` gives the reason if it would not.

    Args:
        module: The submodule.
        *stock: The classes that it may have, each as a `Bypassed`.
    """
    return why_not_bare(module, *stock) is None


def runs_a_replacement(module: Any, stock: Bypassed) -> bool:
    """For a module that has just been found bare."""
    return bool(
        type(module).forward is not stock.kind.forward or "forward" in module.__dict__ or stock.code.replacements
    )


def why_not_readable(module: Any, stock: Bypassed = LINEAR) -> Refusal | None:
    """Why the module's parameters cannot be read in its place: it must be bare, and they whole and plain."""
    if refusal := why_not_bare(module, stock):
        return refusal
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")  # far quicker than attributes
    if weight is None:  # FSDP sets a view as a plain attribute
        weight = module.weight
    if type(weight) not in PLAIN_TYPES:
        return why_not_plain(f"the weight of {type(module).__name__}", weight)
    return None if bias is None else why_not_plain("a bias", bias)


def why_not_plain(subject: str, tensor: object) -> Refusal | None:
    if type(tensor) in PLAIN_TYPES:
        return None
    kind = type(tensor).__name__
    if kind == "DTensor":
        return Refusal("sharded", subject, "is a DTensor")
    is_weight = isinstance(tensor, nn.Parameter)  # what else derives from one holds packed values
    return Refusal("quantised" if is_weight else "unsupported", subject, f"is a {kind}, not a plain tensor")


def why_not_float(subject: str, tensor: Tensor) -> Refusal | None:
    """Kernels take fp32, bf16 and fp16."""
    if tensor.dtype in FLOATS:
        return None
    return Refusal("dtype", subject, f"is in {tensor.dtype}, but the kernels take fp32, bf16 and fp16")


def why_not_plain_float(subject: str, tensor: Tensor) -> Refusal | None:
    return why_not_plain(subject, tensor) or why_not_float(subject, tensor)


def why_not_dense(subject: str, tensor: Tensor) -> Refusal | None:
    """Beyond its class, the tensor's values must be simply what its memory holds."""
    if is_plain(tensor):
        return None
    return why_not_plain(subject, tensor) or Refusal("unsupported", subject, "is not a plain tensor")
