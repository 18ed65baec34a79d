"""Where the samples of a packed batch lie.

Stock has three ways to tell, by attention implementation and release: a count that does not go up by one, a position
of 0, and `cu_seq_lens_q`. A packed batch is compacted only if those that it has all say the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from accel.patches.transformers.caches import cache_in, is_set
from accel.patches.transformers.packing.split import is_flash
from accel.plugin import Refusal

MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_UNCLEAR = Refusal(
    "unsupported",
    "the packed samples",
    "have position ids that do not start at 0 in every sample, or that disagree with cu_seq_lens_q or cu_seq_lens_k",
)
_MAY_MIX = Refusal(
    "unsupported",
    "the packed samples",
    "may attend to each other (pass one packed row with position_ids and use_cache=False, and no attention mask)",
)
_CARRIED_OVER = Refusal(
    "unsupported",
    "the packed samples",
    "lack a matching cu_seq_lens_q and seq_idx, which the linear attention needs to keep them apart",
)


@dataclass(frozen=True)
class Packing:
    """What a call of the text model says about its samples, besides its position ids."""

    marks: dict[str, Any]
    is_flash: bool
    may_have_cache: bool

    @classmethod
    def of(cls, config: Any, inputs: Mapping[str, Any]) -> "Packing":
        marks = {name: inputs[name] for name in MARKS if inputs.get(name) is not None}
        return cls(marks, is_flash(config), cache_in(inputs) is not None or is_set("use_cache", config, inputs))

    def lengths(self, shape: tuple[int, int], counter: Tensor | None, recurrent: bool) -> list[int] | Refusal:
        """For a call without a mask, whose text positions are `counter`. Empty if each row is one sample."""
        rows, width = shape
        if self.is_flash and all(name in self.marks for name in MARKS[:4]):
            counter = None  # which it then ignores
        elif counter is None:
            return _MAY_MIX if "cu_seq_lens_q" in self.marks else []
        tensors = {name: mark for name, mark in self.marks.items() if not name.startswith("max_length")}
        host = _on_host(tensors if counter is None else tensors | {"counter": counter})
        # TRL fills the bounds up with empty sequences.
        given = [host[name].unique_consecutive().tolist() for name in MARKS[:2] if name in host]
        if counter is None:
            bounds = given[0]
        else:
            is_start = host["counter"].diff(prepend=host["counter"][:, :1]) != 1
            bounds = [*is_start.flatten().nonzero().flatten().tolist(), rows * width]
        lengths = [end - start for start, end in pairwise(bounds)]
        if any(each != bounds for each in given) or bounds[:1] + bounds[-1:] != [0, rows * width] or min(lengths) < 1:
            return _UNCLEAR
        if lengths == [width] * rows:
            return []
        if counter is not None and not torch.equal(is_start, host["counter"] == 0):
            return _UNCLEAR
        if rows > 1 if self.is_flash else self.may_have_cache:
            return _MAY_MIX
        if recurrent and not (given and "seq_idx" in host and _runs(host["seq_idx"]) == lengths):
            return _CARRIED_OVER
        return _MAY_MIX if recurrent and self.may_have_cache else lengths


def _runs(numbers: Tensor) -> list[int]:
    counts: Tensor = numbers.flatten().unique_consecutive(return_counts=True)[1]
    return counts.tolist()


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one host-device sync."""
    device = next(reversed(tensors.values())).device
    joined = torch.cat([each.flatten().to(device) for each in tensors.values()]).cpu()
    parts = joined.split([each.numel() for each in tensors.values()])
    return {name: part.view(each.shape) for (name, each), part in zip(tensors.items(), parts, strict=True)}
