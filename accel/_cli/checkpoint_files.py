"""A safetensors checkpoint on disk: reading one a tensor at a time, and writing one whole or not at all."""

import collections
import contextlib
import functools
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

from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner.result_file import read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_SHARD = 5 * 10**9
_PASSES = 8
_BOOKKEEPING = (".git", ".cache")  # records of the old files, and often a second copy of them
_NUMBERED = re.compile(r"(?<!\d)\d+(-of-(\d{1,9})\.safetensors)$")

Read = Callable[[str], Tensor]  # gives the source's tensor of that name


@dataclass(frozen=True)
class Weight:
    """A tensor that is not in memory yet."""

    shape: tuple[int, ...]
    dtype: str
    size: int  # in bytes
    load: Callable[[Read], Tensor]


class Checkpoint:
    """A folder as transformers saves it, or one safetensors file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise Unavailable(f"{path} does not exist")
        self.path, self.is_folder = path, path.is_dir()
        self.config_file = (path if self.is_folder else path.parent) / "config.json"
        self.config = _json_object(self.config_file) if os.path.lexists(self.config_file) else {}
        self.index = _json_object(path / _INDEX) if os.path.lexists(path / _INDEX) else {}
        self.shards = self._find_shards()
        self.weights: dict[str, Weight] = {}
        self.metadata: dict[str, str] = {}
        self._shard_of: dict[str, Path] = {}
        self.largest_shard = max(map(self._read_header, self.shards))
        if absent := sorted(self.index.get("weight_map", {}).keys() - self.weights.keys()):
            raise Unavailable(f"{path / _INDEX} lists the tensor {absent[0]}, which is in none of the shards")

    def _find_shards(self) -> list[Path]:
        path = self.path
        if not self.is_folder:
            if path.name == _INDEX or _shard_count(path) > 1:
                raise Unavailable(f"{path} is only one part of a checkpoint. Pass the checkpoint's folder instead")
            return [path]
        if self.index:
            return _listed_shards(path, self.index)
        found = [path / _WHOLE] if os.path.lexists(path / _WHOLE) else sorted(path.glob("[!.]*.safetensors"))
        if not found:
            hint = "".join(f". Did you mean {snapshot}?" for snapshot in sorted(path.glob("snapshots/*"))[:1])
            raise Unavailable(f"{path} has no safetensors files{hint}")
        if any(_shard_count(shard) != len(found) for shard in found):
            raise Unavailable(
                f"{path} has no index, and its shards are not one complete set: {', '.join(f.name for f in found)}"
            )
        return found

    def _read_header(self, shard: Path) -> int:
        """Returns the bytes of its tensors."""
        with _open(shard) as file:
            self.metadata |= file.metadata() or {}
            for name in (names := file.keys()):
                if name in self.weights:
                    raise Unavailable(f"the tensor {name} is both in {shard} and in another shard")
                view = file.get_slice(name)
                self.weights[name] = _weight(name, tuple(view.get_shape()), view.get_dtype())
                self._shard_of[name] = shard
            return sum(self.weights[name].size for name in names)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Read]:
        """Opens each shard once, since that parses its whole header. The pages that were read stay until the end."""
        with contextlib.ExitStack() as files:
            opened = functools.cache(lambda shard: files.enter_context(_open(shard)))
            yield lambda name: opened(self._shard_of[name]).get_tensor(name)

    def other_files(self) -> list[Path]:
        """Through links, since a hub cache's snapshot holds nothing else."""
        rewritten = {*self.shards, self.path / _INDEX}

        def walk(folder: Path) -> Iterator[Path]:
            for entry in sorted(folder.iterdir()):
                if entry.name in _BOOKKEEPING or entry in rewritten:
                    continue
                if not (entry.is_dir() or entry.is_file()):
                    raise Unavailable(f"{entry} is a broken link, or is not a regular file")
                yield from walk(entry) if entry.is_dir() else [entry]

        return list(walk(self.path)) if self.is_folder else []


def _json_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise Unavailable(f"{path} does not contain a JSON object")
    return content


def _listed_shards(folder: Path, index: dict[str, Any]) -> list[Path]:
    file, listed = folder / _INDEX, index.get("weight_map")
    if not (isinstance(listed, dict) and listed and all(isinstance(name, str) for name in listed.values())):
        raise Unavailable(f"{file} has no weight_map that maps tensor names to files")
    if not isinstance(index.get("metadata") or {}, dict):
        raise Unavailable(f"the metadata in {file} is not a JSON object")
    names = sorted(set(map(Path, set(listed.values()))))
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise Unavailable(f"{file} lists {name}, which is outside the checkpoint's folder")
    if (folder / _WHOLE).exists() and Path(_WHOLE) not in names:
        raise Unavailable(f"{folder} has both {_WHOLE} and an index of other files. Remove the outdated one")
    shards = [folder / name for name in names]
    # A shard that the index has lost would keep its old layout, or go missing without a trace.
    sets = set(map(_set_of, shards))
    for other in sorted(set(folder.iterdir()) - set(shards)):
        if _set_of(other) in sets:
            raise Unavailable(
                f"{file} does not list the shard {other.name}. Repair the index, or remove it to have every shard read"
            )
    for wanted, count in collections.Counter(map(_shard_count, shards)).items():
        if count < wanted:
            raise Unavailable(f"{file} lists only {count} of the {wanted} shards that the file names call for")
    return shards


def _set_of(shard: Path) -> Path:
    """What the shards that were saved together have in common."""
    return shard.parent / _NUMBERED.sub(r"N\1", shard.name)


def _shard_count(shard: Path) -> int:
    numbered = _NUMBERED.search(shard.name)
    return int(numbered[2]) if numbered else 1


def _open(shard: Path) -> Any:
    safetensors = require("safetensors")
    try:
        with shard.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise Unavailable(f"{shard} is only a Git LFS pointer. Run `git lfs pull` to download the weights")
        return safetensors.safe_open(shard, "pt")
    except (OSError, ValueError) as error:  # ValueError: a name that no file can have
        raise Unavailable(f"cannot read {shard}: {getattr(error, 'strerror', None) or error}") from error
    except safetensors.SafetensorError as error:
        raise Unavailable(f"{shard} is truncated, damaged or not a safetensors file: {error}") from error


def _weight(name: str, shape: tuple[int, ...], dtype: str) -> Weight:
    bits = re.search(r"\d+", dtype)  # as in BF16 and F8_E4M3; BOOL has none
    return Weight(shape, dtype, math.prod(shape) * (int(bits[0]) if bits else 8) // 8, lambda read: read(name))


def write(
    source: Checkpoint, weights: Mapping[str, Weight], metadata: dict[str, str], path: Path, say: Callable[[str], None]
) -> None:
    """A checkpoint like `source` with other weights. `path` appears only once all of it is on the disk."""
    if source.is_folder and path.resolve().is_relative_to(source.path.resolve()):
        raise Unavailable(f"{path} is inside {source.path}. Choose a destination outside the source folder")
    safetensors, metadata = require("safetensors"), {"format": "pt", **source.metadata, **metadata}
    try:
        others = source.other_files()
        with _draft_of(path) as draft:
            shards = (
                {draft / name: part for name, part in _split(source, weights)} if source.is_folder else {draft: weights}
            )
            for number, (file, part) in enumerate(shards.items(), 1):
                say(f"Writing shard {number} of {len(shards)}, {sum(w.size for w in part.values()) / 1e6:,.1f} MB")
                _save(file, _copies(source, part), metadata)
            if len(shards) > 1:
                totals = {**(source.index.get("metadata") or {}), "total_size": sum(w.size for w in weights.values())}
                places = {name: file.name for file, part in shards.items() for name in part}
                index = json.dumps({"metadata": totals, "weight_map": places}, indent=2, sort_keys=True)
                (draft / _INDEX).write_text(index + "\n")
            for file in others:
                copy = draft / file.relative_to(source.path)
                if copy.exists():
                    raise Unavailable(f"{file} is not in the index, but has the name of a new shard. Move it elsewhere")
                say(f"Copying {copy.relative_to(draft)}")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except (OSError, safetensors.SafetensorError) as error:
        raise Unavailable(f"{path} was not written: {error}") from error


def _split(source: Checkpoint, weights: Mapping[str, Weight]) -> list[tuple[str, dict[str, Weight]]]:
    """Into shards no larger than the source's, unless one tensor is."""
    parts = _parts(weights, min(_LARGEST_SHARD, source.largest_shard))
    numbered = [(f"model-{n:05}-of-{len(parts):05}.safetensors", part) for n, part in enumerate(parts, 1)]
    return numbered if len(parts) > 1 else [(_WHOLE, parts[0])]


def _parts(weights: Mapping[str, Weight], limit: int) -> list[dict[str, Weight]]:
    parts: list[dict[str, Weight]] = []
    room = -1
    for name, weight in weights.items():
        if weight.size > room:
            parts.append({})
            room = limit
        parts[-1][name] = weight
        room -= weight.size
    return parts


def _copies(source: Checkpoint, weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """In a few passes: a single one would keep all the source's pages, and one for each tensor is quadratic."""
    copies: dict[str, Tensor] = {}
    for part in _parts(weights, sum(w.size for w in weights.values()) // _PASSES):
        with source.reading() as read:
            copies |= {name: w.load(read).clone(memory_format=torch.contiguous_format) for name, w in part.items()}
    return copies


def _save(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    file.parent.mkdir(exist_ok=True)
    file.touch()
    mode = file.stat().st_mode  # safetensors would leave it readable by its owner alone
    require("safetensors.torch").save_file(tensors, file, metadata)
    file.chmod(mode)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A place beside `path`, renamed to it at the end. What a killed run left there is removed."""

    def require_vacant() -> None:
        if os.path.lexists(path):
            raise Unavailable(f"{path} exists already. Remove it, or choose another name")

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
