"""A safetensors checkpoint on disk: reading one a tensor at a time, and writing one whole or not at all."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel._log import Unavailable
from accel._machine import require
from accel.benchmarks.result_file import read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_SHARD = 5 * 10**9
_BOOKKEEPING = (".git", ".cache")  # records of the old files, and often a second copy of them


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory yet."""

    shape: tuple[int, ...]
    dtype: str
    size: int  # in bytes
    load: Callable[[], Tensor]


class Checkpoint:
    """A folder as transformers saves it, or one safetensors file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise Unavailable(f"{path} does not exist")
        self.path, self.is_folder = path, path.is_dir()
        config = (path if self.is_folder else path.parent) / "config.json"
        self.config = _json_object(config) if os.path.lexists(config) else {}
        self.index = _json_object(path / _INDEX) if os.path.lexists(path / _INDEX) else {}
        self.shards = self._find_shards()
        self.weights: dict[str, Weight] = {}
        self.metadata: dict[str, str] = {}
        self.largest_shard = max(map(self._read_header, self.shards))
        if absent := sorted(self.index.get("weight_map", {}).keys() - self.weights.keys()):
            raise Unavailable(f"{path / _INDEX} lists {absent[0]}, which is in none of its shards")

    def _find_shards(self) -> list[Path]:
        path = self.path
        if not self.is_folder:
            if path.name == _INDEX or _shard_count(path) > 1:
                raise Unavailable(f"{path} is one part of a checkpoint: give its folder")
            return [path]
        if self.index:
            listed = self.index.get("weight_map")
            if not (isinstance(listed, dict) and listed and all(isinstance(name, str) for name in listed.values())):
                raise Unavailable(f"{path / _INDEX} has no weight_map from tensors to files")
            if (path / _WHOLE).exists() and _WHOLE not in listed.values():
                raise Unavailable(f"{path} has both {_WHOLE} and an index of other files: move the stale one away")
            return [path / name for name in sorted(set(listed.values()))]
        found = [path / _WHOLE] if os.path.lexists(path / _WHOLE) else sorted(path.glob("[!.]*.safetensors"))
        if not found:
            hint = "".join(f". Did you mean {snapshot}?" for snapshot in sorted(path.glob("snapshots/*"))[:1])
            raise Unavailable(f"{path} has no safetensors files{hint}")
        if any(_shard_count(shard) != len(found) for shard in found):
            raise Unavailable(
                f"{path} has no index, and these are not one whole set: {', '.join(f.name for f in found)}"
            )
        return found

    def _read_header(self, shard: Path) -> int:
        """Returns the bytes of its tensors."""
        with _opened(shard) as file:
            self.metadata |= file.metadata() or {}
            for name in (names := file.keys()):
                if name in self.weights:
                    raise Unavailable(f"{name} is in {shard} and in another shard too")
                view = file.get_slice(name)
                self.weights[name] = _weight(shard, name, tuple(view.get_shape()), view.get_dtype())
            return sum(self.weights[name].size for name in names)

    def other_files(self) -> list[Path]:
        """Through links, since a hub cache's snapshot holds nothing else."""

        def walk(folder: Path) -> Iterator[Path]:
            for entry in sorted(folder.iterdir()):
                if entry.name in _BOOKKEEPING or entry in (*self.shards, self.path / _INDEX):
                    continue
                if not (entry.is_dir() or entry.is_file()):
                    raise Unavailable(f"{entry} is a broken link, or no regular file")
                yield from walk(entry) if entry.is_dir() else [entry]

        return list(walk(self.path)) if self.is_folder else []


def _json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise Unavailable(f"{path} holds no JSON object")
    return content


def _shard_count(shard: Path) -> int:
    numbered = re.search(r"\d+-of-(\d+)\.safetensors$", shard.name)
    return int(numbered[1]) if numbered else 1


@contextlib.contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    safetensors = require("safetensors")
    try:
        with shard.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise Unavailable(f"{shard} is a Git LFS pointer: run git lfs pull")
        with safetensors.safe_open(shard, "pt") as file:
            yield file
    except OSError as error:
        raise Unavailable(f"cannot read {shard}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise Unavailable(f"{shard} is cut short, damaged or not safetensors: {error}") from error


def _weight(shard: Path, name: str, shape: tuple[int, ...], dtype: str) -> Weight:
    def load() -> Tensor:
        with _opened(shard) as file:  # a mapping of its own, whose pages go when the tensor does
            tensor: Tensor = file.get_tensor(name)
            return tensor

    bits = re.search(r"\d+", dtype)  # as in BF16 and F8_E4M3; BOOL has none
    return Weight(shape, dtype, math.prod(shape) * (int(bits[0]) if bits else 8) // 8, load)


def write(
    source: Checkpoint, weights: Mapping[str, Weight], metadata: dict[str, str], path: Path, say: Callable[[str], None]
) -> None:
    """A checkpoint like `source` with other weights. `path` appears only once all of it is on the disk."""
    if source.is_folder and path.resolve().is_relative_to(source.path.resolve()):
        raise Unavailable(f"{path} is inside {source.path}, which must not change: choose a place outside it")
    safetensors, metadata = require("safetensors"), {"format": "pt", **source.metadata, **metadata}
    try:
        others = source.other_files()
        with _draft_of(path) as draft:
            shards = (
                {draft / name: part for name, part in _split(source, weights)} if source.is_folder else {draft: weights}
            )
            for number, (file, part) in enumerate(shards.items(), 1):
                say(f"Writing shard {number} of {len(shards)}, {sum(w.size for w in part.values()) / 1e6:,.1f} MB")
                _save(file, part, metadata)
            if len(shards) > 1:
                totals = {**(source.index.get("metadata") or {}), "total_size": sum(w.size for w in weights.values())}
                places = {name: file.name for file, part in shards.items() for name in part}
                index = json.dumps({"metadata": totals, "weight_map": places}, indent=2, sort_keys=True)
                (draft / _INDEX).write_text(index + "\n")
            for file in others:
                copy = draft / file.relative_to(source.path)
                if copy.exists():
                    raise Unavailable(f"{file} is not in the index, and a new shard needs its name: move it away")
                say(f"Copying {copy.relative_to(draft)}")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except (OSError, safetensors.SafetensorError) as error:
        raise Unavailable(f"{path} was not written: {error}") from error


def _split(source: Checkpoint, weights: Mapping[str, Weight]) -> list[tuple[str, dict[str, Weight]]]:
    """Into shards no larger than the source's, unless one tensor is."""
    limit = min(_LARGEST_SHARD, source.largest_shard)
    parts: list[dict[str, Weight]] = []
    room = -1
    for name, weight in weights.items():
        if weight.size > room:
            parts.append({})
            room = limit
        parts[-1][name] = weight
        room -= weight.size
    numbered = [(f"model-{n:05}-of-{len(parts):05}.safetensors", part) for n, part in enumerate(parts, 1)]
    return numbered if len(parts) > 1 else [(_WHOLE, parts[0])]


def _save(file: Path, weights: Mapping[str, Weight], metadata: dict[str, str]) -> None:
    file.parent.mkdir(exist_ok=True)
    file.touch()
    mode = file.stat().st_mode  # safetensors would leave it readable by its owner alone
    # Copies, since there is a limit to the number of mappings, and each is as large as a shard.
    tensors = {name: w.load().clone(memory_format=torch.contiguous_format) for name, w in weights.items()}
    require("safetensors.torch").save_file(tensors, file, metadata)
    file.chmod(mode)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A place beside `path`, renamed to it at the end. What a killed run left there is removed."""

    def require_vacant() -> None:
        if os.path.lexists(path):
            raise Unavailable(f"{path} exists: remove it, or choose another name")

    require_vacant()
    filelock, workshop = require("filelock"), path.with_name(f".{path.name}.partial")
    workshop.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workshop / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise Unavailable(f"another process is writing {path}") from None
    try:
        with lock:
            shutil.rmtree(workshop / "new", ignore_errors=True)
            (workshop / "new").mkdir()
            draft = workshop / "new" / path.name
            yield draft
            for file in filter(Path.is_file, (workshop / "new").rglob("*")):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            require_vacant()
            draft.rename(path)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
