"""A data set's values as tensors, in the forms that datasets, pandas, Arrow and NumPy give them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Batch = Mapping[str, Any]


def as_list(values: Any) -> list[Any]:
    """The items of a column, or the rows of a table."""
    if hasattr(values, "to_pylist"):  # Arrow
        return list(values.to_pylist())
    if hasattr(values, "iterrows"):  # a DataFrame, which would give the names of its columns
        return list(values.to_dict("records"))
    return list(values.tolist() if hasattr(values, "tolist") else values)


def numbers(batch: Batch, key: str) -> Tensor | None:
    """None if the batch has nothing under `key`."""
    if _is_absent(value := batch.get(key)):
        return None
    try:
        return _as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{key} must be numbers, in rows of one length and with none missing ({error})") from None


def integers(batch: Batch, key: str) -> Tensor | None:
    """Whole floats count, since pandas turns a column to floats if it has a gap."""
    if (found := numbers(batch, key)) is None:
        return None
    if found.is_floating_point() and len(others := found[found.frac() != 0]):
        raise ValueError(f"{key} must be whole numbers, and has {others[0]:g}")
    return found.long()


def _is_absent(value: Any) -> bool:
    """A table marks an empty cell with None, NaN or pandas' NA."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # Parquet's nested lists come as arrays of arrays.
    if hasattr(value, "to_pylist") or hasattr(value, "iloc") or getattr(value, "dtype", None) == "object":
        value = as_list(value)
    if isinstance(value, list | tuple):
        if value and getattr(value[0], "ndim", 0) > 0:  # which torch refuses, or is slow to read
            return torch.stack([_as_tensor(row) for row in value])
    elif hasattr(value, "strides"):  # an array may be read-only or reversed, and a tensor cannot
        value = value.copy()
    tensor = torch.as_tensor(value, device="cpu")
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # storage widens the processor's floats
