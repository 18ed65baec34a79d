"""Write counts, lists and tables, and keep text from a file from acting on a terminal or a Markdown page."""

import re
from collections.abc import Iterable, Sequence

# Control codes, what breaks or reorders a line, and what UTF-8 or XML cannot hold.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(
    r"""
    [\\`*<>|&~$\#]
    | (?<![^\W_])_ | _(?![^\W_])  # inside a word it is no emphasis
    | (?<=\])[(\[:]               # what would make a link of the brackets before it
    | ^[-+\[]                     # a list or a checkbox
    """,
    re.VERBOSE,
)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def in_words(items: Iterable[str]) -> str:
    """As in "a, b and c"."""
    listed = list(items)
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n  ".join([title, *lines])


def printable(text: str, keep: str = "") -> str:
    """With control codes spelled as Python does, except those to `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def markdown(text: str) -> str:
    """For a table's cell, a heading or a list's item."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # which would start a numbered list


def markdown_code(text: str) -> str:
    """A code span has no escapes, so its fence is longer than any run of backticks inside."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{printable(text)}{space}{fence}" if text else ""
