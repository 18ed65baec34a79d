"""fp32 weights under autocast are cast once for a call of `generate`, and not in each step or replay.

A write to a weight through `.data` leaves no trace, so a copy cannot be checked. The copies are therefore made after
the prefill, and only if nothing but known code will run until the call ends.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel._internal import KeptCasts, alone, current, entered, free_memory, head_dim, is_on, note_run
from accel.patches.transformers.generate.guards import (
    LOOP_METHODS,
    decoder_of,
    why_callbacks_may_write,
    why_not_its_own,
)
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.module_guards import why_not_known
from accel.plugin import Refusal, is_capturing, is_plain, note_refusal, why_not_tolerated

_NO_MEMORY = Refusal(
    "failed",
    "the device",
    "has too little free memory for both the KV cache and a copy of the weights in the autocast dtype",
)
_SPARE = 1 << 30  # bytes, for logits, activations and graphs


@contextlib.contextmanager
def keeping_casts(model: Any, rows: int, options: Mapping[str, Any]) -> Iterator[None]:
    """Around the loop and the end of its graphs, which read the copies. `options` are the loop's."""
    copies = _Copies(model, rows, options)
    try:
        with entered(KeptCasts(copies.find)):
            yield
    finally:
        copies.by_weight.clear()  # a traceback may keep this frame


class _Copies:
    """They are all made at once, in an eager step, and none goes before the call ends."""

    def __init__(self, model: Any, rows: int, options: Mapping[str, Any]) -> None:
        self.model, self.rows, self.options = model, rows, options
        self.is_decided = not (is_on("decode_casts") and is_on("linear"))  # without which the layers are called
        self.by_weight: dict[Tensor, Tensor] = {}

    def find(self, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not self.is_decided and current(Step) is not None and not is_capturing(weight.device):
            self.is_decided = True
            note_refusal("decode_casts", self._why_written(weight.device) or self._make(weight.device, dtype))
        copy = self.by_weight.get(weight)
        return copy if copy is not None and copy.dtype == dtype else None

    def _why_written(self, device: torch.device) -> Refusal | None:
        if refusal := why_callbacks_may_write(self.options):
            return refusal
        with alone(device, rewinds=True) as company:  # for which even a waiting thread counts
            return company or _why_not_a_known_model(self.model)

    def _make(self, device: torch.device, dtype: torch.dtype) -> Refusal | None:
        layers = [each for part in _parts(self.model) for each in part.modules() if type(each) is nn.Linear]
        held = [each for layer in layers for each in layer._parameters.values() if type(each) is nn.Parameter]
        weights = [each for each in held if each.dtype == torch.float32 and each.device == device and is_plain(each)]
        needed = sum(map(Tensor.numel, weights)) * dtype.itemsize + self._longest_cache() + _SPARE
        if needed > free_memory(device):
            return _NO_MEMORY
        try:
            self.by_weight = {weight: weight.to(dtype) for weight in weights}
        except torch.OutOfMemoryError:
            return _NO_MEMORY
        note_run("decode_casts")
        return None

    def _longest_cache(self) -> int:
        """Its bytes in fp32. The copies must not take memory that stock would have needed later."""
        config, tokens = decoder_of(self.model).config, self.options["generation_config"].max_length
        width = 2 * config.num_key_value_heads * head_dim(config) * config.num_hidden_layers
        return int(self.rows * (tokens or config.max_position_embeddings) * width * torch.float32.itemsize)


def _parts(model: Any) -> list[nn.Module]:
    """Those that have a step's weights: the text model and the LM head."""
    return [each for each in (decoder_of(model), model.get_output_embeddings()) if each is not None]


def _why_not_a_known_model(model: Any) -> Refusal | None:
    parts = _parts(model)
    path = next((name for name, each in model.named_modules() if each is parts[0]), "").split(".")
    for caller in itertools.accumulate(path[:-1], getattr, initial=model):
        # The wrappers that this policy trusts, such as accelerate's autocast, change no state.
        if refusal := why_not_its_own(caller, *LOOP_METHODS, "forward") or why_not_tolerated(caller, "repeat"):
            return refusal
    return next(filter(None, (why_not_known(part, "replay") for part in parts)), None)
