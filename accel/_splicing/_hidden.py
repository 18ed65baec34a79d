"""A method that is set on an instance hides its class's, and no guard in the spliced code gets to say so."""

import inspect
from typing import Any

from torch import nn

from accel._guards._modules import stands_for_its_own
from accel._guards._source import SPLICED
from accel._guards._trust import author_of
from accel._report._record import note_refusal
from accel._report._refusal import Refusal


def note_hidden_methods(model: nn.Module) -> None:
    for module in model.modules():
        for name, theirs in list(vars(module).items()):
            ours = getattr(type(module), name, None) if callable(theirs) else None
            if not _is_spliced(ours) or _innermost(theirs) is _innermost(ours):
                continue
            if not stands_for_its_own(module, name, "bypass"):
                method = f"{type(module).__name__}.{name}"
                own = f"has its own {name} from {author_of(theirs)}, which is fused only if it calls the original"
                note_refusal(method, Refusal("replaced", "an instance", own))


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(getattr(function, "__func__", function))
    return getattr(function, "__func__", function)


def _is_spliced(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code is not None and code.co_filename.startswith(SPLICED)
