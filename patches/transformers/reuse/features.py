"""The vision encoder runs only on the images that it has not seen in its present state.

This is inside the encoder's `forward`, so the hooks of the encoder itself still run on the whole batch, and a trainer
that calls it directly is served too. It can go once transformers keeps features between calls.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import _VF, Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten, tree_unflatten

from accel._internal import Store, assign, can_read, current, entered, locate, note_run, record, refusal_in
from accel.ops._digest import digest_each
from accel.patches.transformers.attention_guards import TextModelGuard
from accel.patches.transformers.compact.guards import FOR_THE_TEXT
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.reuse.guards import (
    relevant_options,
    why_not_now,
    why_not_reusable,
    why_not_reusable_with_a_blank,
)
from accel.patches.transformers.reuse.memory import make_room_to_encode
from accel.patches.transformers.reuse.sharded import Shards, units_in
from accel.patches.transformers.reuse.state import State, look_at_other_threads
from accel.patches.transformers.vision.grids import on_host, send_with_host_copy
from accel.plugin import Refusal, Unavailable, note_refusal, rewrite

_TRAINED = Refusal(
    "unsupported", "the vision encoder", "is being trained (freeze it to reuse its features in training)"
)
_SALIENCY = Refusal("unsupported", "the pixels", "require gradients")
_OTHER_RANK = Refusal(
    "sharded", "another rank", "fell back, and all ranks have to gather the vision encoder's weights together"
)
_MAY_GATHER = Refusal(
    "sharded", "the backward", "runs through the vision encoder while FSDP2 has left its weights gathered"
)
_guards: dict[str, TextModelGuard] = {}  # by the module of each family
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
    shards: Shards | None
    of_all_ranks: Tensor | None = None
    """The digests of their weights."""

    def run(self) -> Any:
        note_run("reuse", self.forward.__module__)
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
        if _makes_gradients(self.tower):
            return tree_unflatten([tensor.requires_grad_().clone() for tensor in tensors], layout)
        return output

    def _keys(self) -> tuple[Store, list[Hashable]]:
        if self.of_all_ranks is None:
            digests = _VF.cat([digest_each(self.images), self.state.digests()]).cpu()  # the one sync
            of_images, of_weights = digests[: len(self.images)].tolist(), digests[len(self.images) :]
        else:
            of_images, of_weights = digest_each(self.images).tolist(), self.of_all_ranks
        alike = self.state.settings, self.images[0].dtype, self.images[0].shape[1:]
        keys: list[Hashable] = [(*alike, *grid, *each) for grid, each in zip(self.sizes, of_images, strict=True)]
        return self.state.store(of_weights, spills=True, of_shards=self.of_all_ranks is not None), keys

    def _encode(self, numbers: Sequence[int]) -> list[Features]:
        if not numbers:
            if self.shards:  # any one token serves as the blank
                side = self.tower.config.spatial_merge_size
                self._run_the_body(self.images[0][: side**2], [[1, side, side]])
            return []
        images = [self.images[number] for number in numbers]
        pixels = images[0] if len(images) == 1 else _VF.cat(images)
        tensors, layout = tree_flatten(self._run_the_body(pixels, [self.sizes[number] for number in numbers]))
        # A tensor has a row for each patch, or else for each token.
        pieces = [tensor.split([len(each) * len(tensor) // len(pixels) for each in images]) for tensor in tensors]
        return [(of_an_image, layout) for of_an_image in zip(*pieces, strict=True)]

    def _run_the_body(self, pixels: Tensor, sizes: Sequence[Sequence[int]]) -> Any:
        grids = torch.tensor(sizes, dtype=self.grids.dtype, device="cpu")
        with entered(self):
            return self.forward(self.tower, pixels, send_with_host_copy(self.grids.device, grids), **self.options)


def _makes_gradients(tower: Any) -> bool:
    """`enable_input_require_grads`, as for checkpointing under LoRA, gives stock's features a gradient."""
    names = (getattr(hook, "__name__", "") for hook in tower.patch_embed._forward_hooks.values())
    return torch.is_grad_enabled() and any(name.startswith("make_inputs_require_grad") for name in names)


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
    if current(_Encoding):
        return None
    if units := units_in(tower):  # Dynamo may give up on one rank alone, so a compiled call too meets the others
        together: Callable[..., _Encoding | None] = torch.compiler.disable(_planned_together)
        return together(units, is_dynamo_compiling(), forward, tower, pixels, grids, options)
    return _planned_alone(forward, tower, pixels, grids, options)


def _planned_together(units: Sequence[Any], is_compiled: bool, *call: Any) -> _Encoding | None:
    """All ranks fall back if one does: its shards are unknown, and its backward may gather where theirs would not."""
    if current(_Encoding):
        return None
    try:
        shards = Shards(units)
    except Unavailable as error:
        note_refusal("reuse", refusal_in(error, "the vision encoder"))
        return None
    encoding = None if is_compiled else _planned_alone(*call, shards=shards)  # type: ignore[misc]
    if not shards.will_gather:
        refusal = _MAY_GATHER if encoding and _makes_gradients(encoding.tower) else None
        return None if note_refusal("reuse", refusal) else encoding
    of_all_ranks = shards.exchange(encoding.state.digests() if encoding else None)
    if encoding is None or note_refusal("reuse", _OTHER_RANK if of_all_ranks is None else None):
        return None
    return replace(encoding, of_all_ranks=of_all_ranks)


def _planned_alone(
    forward: Callable[..., Any],
    tower: Any,
    pixels: Any,
    grids: Any,
    options: Mapping[str, Any],
    shards: Shards | None = None,
) -> _Encoding | None:
    if not (can_read(pixels) and can_read(grids)) or grids.shape[1:] != (3,):
        return None
    make_room_to_encode(tower, pixels)
    look_at_other_threads()
    refusal = why_not_now(pixels.device) or _why_gradients(tower, pixels)
    refusal = refusal or _why_not_attention(forward, tower)
    refusal = refusal or (why_not_reusable_with_a_blank(tower) if shards else why_not_reusable(tower, tower))
    if note_refusal("reuse", refusal):
        return None
    sizes = on_host(grids).tolist()
    patches = list(map(math.prod, sizes))
    if sum(patches) != len(pixels) or min(patches, default=0) < 1:  # for stock to raise
        return None
    try:
        settings, instead = ({"FSDP2": shards.settings}, shards.weights) if shards else ({}, {})
        state = State(tower, pixels.device, relevant_options(tower.config, options, FOR_THE_TEXT) | settings, instead)
    except Unavailable as error:
        note_refusal("reuse", refusal_in(error, "the vision encoder"))
        return None
    if torch.is_grad_enabled() and state.needs_gradients():
        note_refusal("reuse", _TRAINED)
        return None
    return _Encoding(forward, tower, pixels.split(patches), grids, sizes, options, state, shards)


def _why_not_attention(forward: Callable[..., Any], tower: Any) -> Refusal | None:
    """The blocks look their attention function up as they run, so the guard of their code does not reach it."""
    guard = _guards.get(forward.__module__)
    return (
        guard.why_not_attention(tower.config)
        if guard
        else Refusal("switched off", "reuse", "was turned off during the call")
    )


def _why_gradients(tower: Any, pixels: Tensor) -> Refusal | None:
    if not torch.is_grad_enabled():
        return None
    if pixels.requires_grad:
        return _SALIENCY
    return _TRAINED if any(each.requires_grad for each in (*tower.parameters(), *tower.buffers())) else None


def encode_only_new_images(model: Modeling, _: str) -> None:
    path = model.forward("tower")
    forward = locate(model.module, path)
    assign(_guards, forward.__module__, TextModelGuard(model))
    # No splice, whose own check could turn one rank away while the others wait. The guards confirm all of the body.
    template = "if _encoding := planned(self, hidden_states, grid_thw, kwargs): return _encoding.run()\n..."
    rewrite(model.module, path, template=template, helpers={"planned": partial(_planned, forward)})
