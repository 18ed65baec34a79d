"""The groups in each of verl's three kinds of batch."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from accel.patches.trainers.groups.dealing import Row, Rows

_SAMPLED = 1009  # values of each image. Comparing all would read gigabytes, and the model does that anyway.


def tables() -> Any:
    return sys.modules["verl.utils.tensordict_utils"]


def setting(batch: Any, name: str, default: Any = None) -> Any:
    if is_keyed(batch):
        return batch.extra_info.get(name, default)
    return tables().get_non_tensor_data(batch, name, default)


def column(batch: Any, name: str) -> list[Any] | None:
    """A value for each row, also where the rows have one in common."""
    found = batch.get(name, None)
    return None if found is None else list(found.tolist())


def is_keyed(batch: Any) -> bool:
    """The default trainer holds only keys and tags, and the rows lie in a queue."""
    return hasattr(batch, "tags") and hasattr(batch, "extra_info")


def rows_of(batch: Any) -> Rows | None:
    """None if the batch does not tell prompts from answers, as in SFT."""
    if is_keyed(batch):
        return Rows(map(_tagged, batch.keys, batch.tags))
    if hasattr(batch, "non_tensor_batch"):
        return _read(batch.batch, batch.non_tensor_batch)
    return _read(batch, {name: column(batch, name) for name in ("uid", "multi_modal_inputs")})


def _tagged(key: str, tag: Mapping[str, Any]) -> Row:
    """A key is `{uid}_{session}_{index}`. Fillers have one uid, and would make up a step with nothing to learn."""
    group = key if tag.get("is_padding") else key.rsplit("_", 2)[0]
    return Row((group, tag["prompt_len"]), tag["prompt_len"], tag["seq_len"])


def _read(tensors: Any, others: Mapping[str, Any]) -> Rows | None:
    names = set(tensors.keys())
    if "prompts" not in names:
        return None
    if tensors["prompts"].is_nested:
        prompts, lengths = tensors["prompts"].cpu().unbind(), tensors["input_ids"].offsets().diff()
    elif "attention_mask" in names:
        real = tensors["attention_mask"].cpu().bool()
        prompts = [ids[mask[: len(ids)]] for ids, mask in zip(tensors["prompts"].cpu(), real, strict=True)]
        lengths = real.sum(1)
    else:
        return None
    columns = [others[name] for name in ("uid", "multi_modal_inputs") if others.get(name) is not None]
    return Rows(
        Row((ids.numpy().tobytes(), *(_sketch(each[index]) for each in columns)), len(ids), length)
        for index, (ids, length) in enumerate(zip(prompts, lengths.tolist(), strict=True))
    )


def _sketch(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        flat = value.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLED | 1]  # an odd stride visits every channel
        return value.shape, sample.to("cpu", torch.float32).numpy().tobytes()
    if hasattr(value, "items"):
        return frozenset((name, _sketch(each)) for name, each in value.items())
    return tuple(map(_sketch, value)) if isinstance(value, list | tuple) else repr(value)
