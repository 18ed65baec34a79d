"""The vision encoder runs only on the images that it has not seen in its present state.

This is inside the encoder's `forward`, so the hooks of the encoder itself still run on the whole batch, and a trainer
that calls it directly is served too. It can go once transformers keeps features between calls.
"""

import ast
import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import _VF, Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from accel._internal import Store, can_read, current, definition, entered, locate, record, refusal_in, statements
from accel.ops._digest import digest_each
from accel.patches.transformers.compact.guards import FOR_THE_TEXT
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.reuse.guards import relevant_options, why_not_now, why_not_reusable
from accel.patches.transformers.reuse.memory import make_room_to_encode
from accel.patches.transformers.reuse.state import State
from accel.patches.transformers.vision.grids import on_host, send_with_host_copy
from accel.plugin import Refusal, Unavailable, note_refusal, splice

_TRAINED = Refusal("unsupported", "the vision encoder", "is being trained. Freeze it to reuse its features in training")
_SALIENCY = Refusal("unsupported", "the pixels", "need a gradient")
Features = tuple[Sequence[Tensor], Any]  # of one image: the tensors of the output, and how it holds them


@dataclass(frozen=True)
class _Encoding:
    """One call of the encoder. It is entered in the context while `forward`, the encoder's own, runs on the misses."""

    forward: Callable[..., Any]
    tower: Any
    images: Sequence[Tensor]
    grids: Tensor
    sizes: Sequence[Sequence[int]]
    """The grids, on the host."""
    options: Mapping[str, Any]
    state: State

    def run(self) -> Any:
        is_training = torch.is_grad_enabled()
        with torch.no_grad():
            store, keys = self._keys()
            found = {key: store.get(key) for key in keys}
            missing = {key: keys.index(key) for key, features in found.items() if features is None}
            record.counters["reuse"].update(images_encoded=len(missing), encoder_hits=len(keys) - len(missing))
            new = dict(zip(missing, self._encode(list(missing.values())), strict=True))
            if new and self.state.holds():
                _keep(store, new, on_the_host=is_training)
            output = _joined([new.get(key) or found[key] for key in keys], self.images[0].device)  # type: ignore[misc]
        tensors, layout = tree_flatten(output)
        # `enable_input_require_grads`, as for checkpointing under LoRA, gives stock's features a gradient.
        if is_training and self.tower.patch_embed._forward_hooks and _makes_gradients(self.tower.patch_embed):
            return tree_unflatten([tensor.requires_grad_().clone() for tensor in tensors], layout)
        return output

    def _keys(self) -> tuple[Store, list[Hashable]]:
        digests = _VF.cat([digest_each(self.images), self.state.digests()]).cpu()  # the one sync
        of_images, of_weights = digests[: len(self.images)].tolist(), digests[len(self.images) :]
        alike = self.state.settings, self.images[0].dtype, self.images[0].shape[1:]
        keys: list[Hashable] = [(*alike, *grid, *each) for grid, each in zip(self.sizes, of_images, strict=True)]
        return self.state.store(of_weights, spills=True), keys

    def _encode(self, numbers: Sequence[int]) -> list[Features]:
        if not numbers:
            return []
        images = [self.images[number] for number in numbers]
        grids = torch.tensor([self.sizes[number] for number in numbers], dtype=self.grids.dtype, device="cpu")
        pixels = images[0] if len(images) == 1 else _VF.cat(images)
        with entered(self):
            output = self.forward(self.tower, pixels, send_with_host_copy(self.grids.device, grids), **self.options)
        tensors, layout = tree_flatten(output)
        # A tensor has a row for each patch, or else for each token.
        pieces = [tensor.split([len(each) * len(tensor) // len(pixels) for each in images]) for tensor in tensors]
        return [(of_an_image, layout) for of_an_image in zip(*pieces, strict=True)]


def _makes_gradients(module: Any) -> bool:
    return any(hook.__name__.startswith("make_inputs_require_grad") for hook in module._forward_hooks.values())


def _keep(store: Store, new: Mapping[Hashable, Features], on_the_host: bool) -> None:
    """In training the device's memory is left to the backward and the optimiser."""
    with contextlib.suppress(torch.OutOfMemoryError):
        for key, (tensors, layout) in new.items():
            store.put(key, [t.to("cpu" if on_the_host else t.device, copy=True) for t in tensors], layout)


def _joined(images: Sequence[Features], device: torch.device) -> Any:
    """In new tensors, which are the caller's to change."""
    by_field = zip(*(tensors for tensors, _ in images), strict=True)
    return tree_unflatten([_VF.cat([each.to(device) for each in field]) for field in by_field], images[0][1])


def _planned(
    forward: Callable[..., Any], tower: Any, pixels: Any, grids: Any, options: Mapping[str, Any]
) -> _Encoding | None:
    """None if the call is left to stock."""
    if not (can_read(pixels) and can_read(grids)) or current(_Encoding) or grids.shape[1:] != (3,):
        return None
    make_room_to_encode(tower, pixels)
    if note_refusal(
        "reuse", why_not_now(pixels.device) or _why_gradients(tower, pixels) or why_not_reusable(tower, tower)
    ):
        return None
    sizes = on_host(grids).tolist()
    patches = list(map(math.prod, sizes))
    if sum(patches) != len(pixels) or min(patches, default=0) < 1:  # for stock to raise
        return None
    try:
        state = State(tower, pixels.device, relevant_options(tower.config, options, FOR_THE_TEXT))
    except Unavailable as error:
        note_refusal("reuse", refusal_in(error, "the vision encoder"))
        return None
    return _Encoding(forward, tower, pixels.split(patches), grids, sizes, options, state)


def _why_gradients(tower: Any, pixels: Tensor) -> Refusal | None:
    if not torch.is_grad_enabled():
        return None
    if pixels.requires_grad:
        return _SALIENCY
    return _TRAINED if any(each.requires_grad for each in (*tower.parameters(), *tower.buffers())) else None


def encode_only_new_images(model: Modeling, _: str) -> None:
    path = model.forward("tower")
    forward = locate(model.module, path)
    splice(
        model.module,
        path,
        pattern=ast.unparse(statements(definition(forward))[0]),  # whatever it is, since the guards confirm the rest
        guard="_encoding := planned(self, hidden_states, grid_thw, kwargs)",
        fused="return _encoding.run()",
        helpers={"planned": partial(_planned, forward)},
    )
