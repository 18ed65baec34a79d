"""Decode a file once if a call names it several times. Under `reuse`, decode it only if its bytes are new."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import Tensor

from accel._internal import Store, author_of, current, entered, is_on

# Where transformers finds `decode_image`, in one release or another.
_DECODERS = "torchcodec.decoders", "torchvision.io", "transformers.image_utils"
_store = Store()


class _Decoded(dict[str, Any]):
    """By path or by text in base64, during the outermost call of `fetch_images`."""


def fetching(processor: Any, kind: type, fetch: FunctionType) -> AbstractContextManager[None]:
    """`fetch` calls itself through the processor, where a subclass could change an image before it is copied."""
    is_stock = issubclass(type(processor), kind) and getattr(processor.fetch_images, "__func__", None) is fetch
    return entered(_Decoded()) if is_stock and current(_Decoded) is None else contextlib.nullcontext()


def load_once(load: Callable[[str], Any], source: str) -> Any:
    """A server may answer one URL with different images, so each is fetched."""
    decoded = current(_Decoded)
    if decoded is None or source.startswith(("http://", "https://")) or not _is_stock(load):
        return load(source)
    if source in decoded:
        image = decoded[source]
        return image.clone() if isinstance(image, Tensor) else image.copy()
    is_kept = is_on("reuse") and load.__name__ == "load_image_as_tensor"
    image = decoded[source] = _load_if_new(load, source) if is_kept else load(source)
    return image


def _is_stock(load: object) -> bool:
    return type(load) is FunctionType and author_of(load).startswith("transformers.")


def _load_if_new(load: Callable[[str], Tensor], source: str) -> Tensor:
    version = _version(source)
    if version is None:
        return load(source)
    key = load, version[0], *(vars(sys.modules[name]).get("decode_image") for name in _DECODERS if name in sys.modules)
    if found := _store.get(key):
        return found[0][0].clone()
    image = load(source)
    if _version(source) == version:  # or the file was written meanwhile
        _store.put(key, [image.clone()])
    return image


def _version(source: str) -> tuple[Hashable, int] | None:
    """A hash of the encoded image, and when it last changed. None if transformers has an error to raise."""
    try:
        if not os.path.isfile(source):  # noqa: PTH113 (a Path raises for a long text)
            return ("text", hashlib.sha256(source.encode()).digest()), 0
        changed = Path(source).stat().st_ctime_ns
        return ("file", hashlib.sha256(Path(source).read_bytes()).digest()), changed
    except (OSError, ValueError):
        return None
