"""The `mtp.*` tensors of the checkpoint that a Qwen3.5 came from. transformers does not load them.

They are kept beside the model, so that its modules, its state dict and its pickle stay stock's.
"""

import json
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from accel._models._families import FAMILIES, Family
from accel._report._refusal import Refusal
from accel._support._log import Unavailable, describe
from accel._support._runtime import require

PREFIX = "mtp."
Tensors = dict[str, Tensor]
_FAMILIES = [family for family in FAMILIES if "mtp" in family.patches]
_kept: weakref.WeakKeyDictionary[Any, Tensors] = weakref.WeakKeyDictionary()


class _Mapped(Tensors):
    """Tensors that are still their files' pages. To read one after its file was written over could end the process."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._versions: dict[int, object] = {}  # by descriptor, which outlasts a file's removal
        for file in files:
            with require("safetensors").safe_open(file, "pt", device="cpu") as opened:
                names = [name for name in opened.keys() if name.startswith(PREFIX)]  # noqa: SIM118
                self.update({name: opened.get_tensor(name) for name in names})
            if names:
                descriptor = os.open(file, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                self._versions[descriptor] = _version_of(descriptor)

    def is_intact(self) -> bool:
        return all(_version_of(descriptor) == version for descriptor, version in self._versions.items())


def _version_of(descriptor: int) -> object:
    try:
        found = os.fstat(descriptor)
    except OSError:  # as when another host has removed it
        return None
    return found.st_size, found.st_mtime_ns


def mtp_family(model: Any) -> Family | None:
    """None unless it is a whole language model of a family that has the head."""
    homes = {kind.__module__ for kind in type(model).__mro__}
    return next((family for family in _FAMILIES if family.module in homes and "lm_head" in model._modules), None)


def declared_layers(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "mtp_num_hidden_layers", None)


def keep(model: Any, files: Iterable[str]) -> None:
    """From the files that the model is loaded from. That reads only their headers, and outlasts their removal."""
    _kept[model] = _Mapped(Path(file) for file in files if str(file).endswith(".safetensors"))


def kept_tensors(model: Any) -> Tensors:
    """As the checkpoint has them, on the host. Raises `Unavailable`."""
    if declared_layers(model) == 0:
        raise Unavailable(Refusal("absent", "the config", "has mtp_num_hidden_layers=0"))
    if model not in _kept:  # it was loaded before `patch_all()`, or is a copy
        _kept[model] = _found_by_name(model)
    tensors, source = _kept[model], str(model.name_or_path)
    if not tensors:
        raise Unavailable(Refusal("absent", "the checkpoint", f"{source} has no mtp.* tensors in safetensors files"))
    if getattr(tensors.get(f"{PREFIX}norm.weight"), "shape", None) != (model.config.get_text_config().hidden_size,):
        raise Unavailable(
            Refusal("unsupported", "the checkpoint", f"{source} has an MTP head of a different size or format")
        )
    if isinstance(tensors, _Mapped):  # and a save may write over those files
        if not tensors.is_intact():
            raise Unavailable(Refusal("failed", "the checkpoint", f"{source} was overwritten after it was loaded"))
        tensors = _kept[model] = {name: tensor.clone() for name, tensor in tensors.items()}
    return tensors


def unquantised(tensors: Tensors) -> Tensors:
    """The released FP8 checkpoints have a scale for each block of a matrix."""
    suffix, result = "_scale_inv", {}
    for name, tensor in tensors.items():
        if (scales := tensors.get(name + suffix)) is not None:
            result[name] = _scaled(tensor, scales)
        elif not name.endswith(suffix):
            result[name] = tensor
    return result


def _scaled(weight: Tensor, scales: Tensor) -> Tensor:
    scales = scales.float()
    for axis in (-2, -1):
        size, blocks = weight.shape[axis], scales.shape[axis]
        block = 1 << (-(-size // blocks) - 1).bit_length()  # a power of two, and the last may be cut short
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return (weight.float() * scales).bfloat16()


def _found_by_name(model: Any) -> Tensors:
    """In a folder or in the hub's cache. Nothing is downloaded."""
    source = str(model.name_or_path)
    if not source:
        raise Unavailable(Refusal("absent", "the model", "was not loaded from a checkpoint"))

    def find(name: str) -> Path:
        options = {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
        return Path(sys.modules["transformers.utils.hub"].cached_file(source, name, **options))

    try:
        try:
            return _Mapped([find("model.safetensors")])
        except OSError:
            files = json.loads(find("model.safetensors.index.json").read_text())["weight_map"]
        return _Mapped(map(find, sorted({file for name, file in files.items() if name.startswith(PREFIX)})))
    except Exception as error:
        raise Unavailable(Refusal("failed", "the checkpoint", f"{source} cannot be read: {describe(error)}")) from error
