"""The one form in which a guard, a patch or the dispatcher says no."""

from typing import Literal, NamedTuple, get_args

from accel._support._log import Unavailable, describe

Cause = Literal[
    "hooked",  # a module has a hook or a wrapper
    "replaced",  # the code is not what accel knows
    "dtype",
    "sharded",  # or offloaded
    "quantised",
    "compiling",  # or traced, or captured
    "unsupported",  # any other input, setting or model
    "failed",  # an error, or a check that did not pass
    # With the rest, nothing is wrong.
    "no gain",  # stock is as fast
    "absent",  # there is nothing to act on
    "not asked for",
    "switched off",
]
CAUSES = get_args(Cause)
HARMLESS = ("no gain", "absent", "not asked for", "switched off")


class Refusal(NamedTuple):
    """The reason why a fast path does not run. The status shows it as `name (cause): subject predicate`.

    A guard returns a refusal or None. A patch that cannot be applied raises `Unavailable(refusal)`.

    Args:
        cause: The category, such as `"hooked"`. docs/start/troubleshooting.md lists the causes.
        subject: What the reason is about, such as "the input" or the name of a module.
        predicate: The rest of the clause, such as "has a forward hook", without a full stop.
    """

    cause: Cause
    subject: str
    predicate: str

    def __str__(self) -> str:
        return f"{self.subject} {self.predicate}"


def refusal_in(error: BaseException, subject: str) -> Refusal:
    """The one that the error carries, or else one that says what `subject` raised."""
    if not isinstance(error, Unavailable):
        return Refusal("failed", subject, f"raised {describe(error)}")
    carried = next((each for each in error.args if isinstance(each, Refusal)), None)
    return carried or Refusal("unsupported", subject, f"is unavailable: {describe(error)}")
