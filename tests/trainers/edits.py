"""Runs an edited copy of a trainer's source, as its next release might have it."""

import contextlib
import inspect
import linecache
import logging
import tempfile
from pathlib import Path
from unittest import mock

import accel
from accel._guards._source import code_objects
from accel._support import _log


def _functions(module):
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    layers = [each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in members]
    functions = [inspect.unwrap(each) for each in layers if inspect.isfunction(each)]
    return {each for each in functions if inspect.isfunction(each) and each.__globals__ is vars(module)}


@contextlib.contextmanager
def edited(module, old, new):
    """Gives the module's functions the copy's code. A trainer cannot be imported twice, so no line may move."""
    source = Path(module.__file__).read_text()
    assert old in source
    assert old.count("\n") == new.count("\n")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(module, "__file__", f"{folder}/edited.py"):
        Path(module.__file__).write_text(source.replace(old, new))
        compiled = compile(source.replace(old, new), module.__file__, "exec", dont_inherit=True)
        codes = {(code.co_name, code.co_firstlineno): code for code in code_objects(compiled)}
        stock = {function: function.__code__ for function in _functions(module)}
        try:
            for function, code in stock.items():
                function.__code__ = codes.get((code.co_name, code.co_firstlineno), code)
            yield
        finally:
            accel.unpatch_all()
            for function, code in stock.items():
                function.__code__ = code
            linecache.cache.pop(module.__file__, None)


@contextlib.contextmanager
def warnings():
    """Yields a list of accel's warnings. One that an earlier test caused is given again."""
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    _log.logger.addHandler(handler)
    try:
        with mock.patch.object(_log, "_said", {}):
            yield found
    finally:
        _log.logger.removeHandler(handler)


def misfits(tested_with):
    """The patches for which `status()` names that release."""
    release, status = tested_with.partition("==")[2], accel.status()
    return {each.name for each in (*status.patches, *status.fallbacks) if release in each.reason}


def assert_told_once(messages, tested_with):
    package, _, release = tested_with.partition("==")
    assert len([each for each in messages if f"{package} {release}" in each]) == 1, messages
