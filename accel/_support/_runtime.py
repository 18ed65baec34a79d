"""Waiting for a device or not, and importing what only some commands need."""

import importlib
from types import ModuleType

import torch

from accel._support._log import Unavailable, describe


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host, without waiting for the device. From memory that is not pinned, the copy would wait after all."""
    pin = device.type != "cpu" and torch.accelerator.current_accelerator() == torch.device(device.type)
    return (tensor.pin_memory() if pin else tensor).to(device, non_blocking=True)


def require(module: str) -> ModuleType:
    """Import something that only the commands need."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        cause = root_cause(error)
        hint = (
            "; docs/start/install.md lists the extras that install it" if isinstance(cause, ModuleNotFoundError) else ""
        )
        raise Unavailable(f"{module} cannot be imported ({describe(cause)}){hint}") from error


def root_cause(error: BaseException) -> BaseException:
    """transformers reports every failure to import as a missing module."""
    return root_cause(error.__cause__) if error.__cause__ else error
