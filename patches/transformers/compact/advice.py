"""What `compact=True` would have saved on the latest batches, by its own guards and planning."""

import collections
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel._internal import HARMLESS, Status, can_read, current, is_on, record
from accel.patches.transformers.caches import CACHE_NAMES, tokens_in
from accel.patches.transformers.calls import Sources, enter_the_forwards
from accel.patches.transformers.compact.guards import TextGuard, why_not_the_embedding, why_not_the_tower
from accel.patches.transformers.compact.images import Media, first_equals, rows_among_distinct
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.compact.planning import Batch, lay_out, origins
from accel.patches.transformers.compact.prefixes import Tokens
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.module_guards import why_noisy
from accel.plugin import Refusal, rewrite

_BATCHES = 8
_WORTH_IT = 0.1  # of the tokens


class _Verdict(NamedTuple):
    can_compact: bool
    can_share: bool


class _Watched:
    """A model and its latest batches. The model and the pixels are the caller's to free, so they are held weakly."""

    def __init__(self, guard: TextGuard, owner: Any, model: Any) -> None:
        self.guard, self.owner, self.model = guard, weakref.ref(owner), weakref.ref(model)
        self.config, self.text_config = owner.config, model.config
        self.was_training = model.training
        self.first_verdict = self._judge(owner, model)

    def verdict(self) -> _Verdict:
        """What held when the batches ran, and still does."""
        owner, model = self.owner(), self.model()
        now = self.first_verdict if owner is None or model is None else self._judge(owner, model)
        return _Verdict(*map(min, self.first_verdict, now))

    def _judge(self, owner: Any, model: Any) -> _Verdict:
        try:
            if not self.guard.has_tower:
                refusal = self.guard.why_not_the_model(model) or why_not_the_embedding(model)
                return _Verdict(not refusal, not why_noisy(model))
            unshared = why_noisy(model) or why_not_the_embedding(owner) or why_not_the_tower(owner.visual)
            unshared = unshared or self.guard.why_not_the_features(owner)
            return _Verdict(not self.guard.why_not_the_model(model), not unshared)
        except (AttributeError, TypeError):  # a part has been taken out of the model, such as its tower
            return _Verdict(can_compact=False, can_share=False)


@dataclass(frozen=True)
class _Call:
    watched: _Watched
    tokens: int
    batch: Batch | None
    """None if the guard refuses it."""
    input_ids: Tensor | None
    media: list[tuple["weakref.ref[Tensor]", Tensor]]

    def features(self, if_equal: bool) -> list[Tensor]:
        """As the tower would give them. Pixels that are gone count as distinct, or `if_equal` as equal by grid."""
        found = []
        for reference, grid_thw in self.media:
            pixels, grids = reference(), list(map(tuple, grid_thw.tolist()))
            media = Media(grid_thw if pixels is None else pixels.detach(), grids)
            firsts = list(map(grids.index, grids)) if pixels is None and if_equal else list(range(len(grids)))
            if pixels is not None and media.groups and len(pixels) == sum(media.patches):
                firsts = first_equals(media)[0]
            merged = self.watched.config.vision_config.spatial_merge_size**2
            found.append(rows_among_distinct(firsts, [count // merged for count in media.patches]))
        return found

    def savings(self, verdict: _Verdict, if_equal: bool) -> dict[str, int]:
        if self.batch is None or not verdict.can_compact:
            return {}
        guard, real, values = self.watched.guard, self.batch.real(), []
        if isinstance(samples := self.batch.samples(guard), Refusal):
            return {}
        if verdict.can_share and self.input_ids is not None:
            ids = self.input_ids
            made_from = (
                origins(ids, self.watched.config, self.features(if_equal)) if guard.has_tower else ids[..., None]
            )
            values = [made_from.to(real.device), self.batch.position_values()]
        tokens = Tokens(real, values, torch.zeros_like(real), [])
        layout = lay_out(guard, self.batch, samples, tokens, self.watched.text_config)
        return layout.savings if isinstance(layout, Layout) else {}


def _note_batch(guard: TextGuard, model: Any, options: Mapping[str, Any], /, **inputs: Any) -> None:
    """At the start of the text model's forward. This launches nothing."""
    tokens = tokens_in(inputs)
    if not can_read(tokens) or tokens.dim() < 2 or tokens.shape[1] < 2 or is_on("compact"):
        return
    sources = current(Sources) if guard.has_tower else Sources(model, inputs["input_ids"], ())
    if sources is None or (sources.input_ids is not None and sources.input_ids.shape != tokens.shape[:2]):
        return  # as for a part of a prefill
    calls = record.kept.setdefault("compact", collections.deque(maxlen=_BATCHES))
    earlier = [call.watched for call in list(calls) if call.watched.model() is model]
    is_as_before = earlier and earlier[-1].was_training == model.training
    watched = earlier[-1] if is_as_before else _Watched(guard, sources.owner, model)
    inputs = {**options, **inputs}
    is_refused = guard.why_not_the_call(model.config, inputs)
    batch = Batch.of(model, inputs) if len(tokens) and not is_refused else None
    media = [(weakref.ref(pixels), grids) for pixels, grids in sources.media if can_read(pixels) and can_read(grids)]
    calls.append(_Call(watched, tokens.shape[:2].numel(), batch, sources.input_ids, media))


def watch_batches(model: Modeling) -> None:
    enter_the_forwards(model)
    path = model.forward("text_model")
    names = ["input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", *CACHE_NAMES]
    inputs = ", ".join(f"{name}={name}" for name in names if name in model.variables(path))
    helpers = {"note_batch": partial(_note_batch, TextGuard(model))}
    rewrite(model.module, path, template=f"note_batch(self, kwargs, {inputs})\n...", helpers=helpers)


def advise(status: Status) -> str:
    for fallback in status.fallbacks:
        if fallback.name == "compact" and fallback.cause not in HARMLESS:
            return f"compact=True saved less than it could, since {fallback.reason}."
    # Where a watched function has been replaced, the patch would not fit either.
    causes = {(patch.name, patch.module): patch.cause for patch in status.patches}
    modules = {module for name, module in causes if name == "compact" and causes[name, module] == "not asked for"}
    modules = {module for module in modules if not causes.get(("status", module))}
    calls = [call for call in list(record.kept.get("compact", ())) if call.watched.guard.module.__name__ in modules]
    if shares := _shares(calls, if_equal=False):
        return f"In the latest batches, {shares}. compact=True would skip those tokens."
    are_pixels_gone = any(pixels() is None for call in calls for pixels, _ in call.media)
    if are_pixels_gone and (shares := _shares(calls, if_equal=True)):
        return (
            f"If sequences with the same prefix also have the same images, as in GRPO, then {shares}. compact=True "
            "would skip those tokens."
        )
    return ""


def _shares(calls: list[_Call], if_equal: bool) -> str:
    """Empty unless they are worth it."""
    saved = collections.Counter[str]()
    verdicts = {watched: watched.verdict() for watched in {call.watched for call in calls}}
    for call in calls:
        saved.update(call.savings(verdicts[call.watched], if_equal))
    tokens = max(1, sum(call.tokens for call in calls))
    if saved.total() / tokens < _WORTH_IT:
        return ""
    kinds = {"padding_tokens": "were padding", "shared_tokens": "repeated the prefix of another sequence"}
    shares = {what: saved[kind] / tokens for kind, what in kinds.items()}
    return " and ".join(f"{share:.0%} of the tokens {what}" for what, share in shares.items() if share >= 0.005)
