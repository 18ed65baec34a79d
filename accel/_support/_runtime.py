"""Waiting for a device, and importing what only some commands need."""

import importlib
from types import ModuleType

import torch

from accel._support._log import Unavailable, describe


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def require(module: str) -> ModuleType:
    """Import something that only the commands need."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # transformers reports every failure as a missing module
            cause = cause.__cause__
        hint = "; see the extras in accel's usage page" if isinstance(cause, ModuleNotFoundError) else ""
        raise Unavailable(f"{module} cannot be imported ({describe(cause)}){hint}") from error
