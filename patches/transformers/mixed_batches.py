"""One call of each tower in a forward, whatever the batch holds, so that ranks meet in the same collectives.

Stock calls the vision tower twice for images and videos, and skips a tower that has no input. Here images and videos
go through together, and an idle tower gets a blank. Autograd runs the latest operation first, so equal forwards have
equal backwards. This can go once transformers keeps its ranks in step itself.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import _VF, Tensor, distributed, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accel._internal import FAMILIES, blank_image, is_on, why_skipped
from accel.patches.transformers.modeling import Modeling, not_covered, per_family
from accel.patches.transformers.vision.pixels import normalised
from accel.plugin import Refusal, reroute, rewrite

_BLANK_FRAMES = 8  # of mel features, which make one token
_COVERED = {family.module for family in FAMILIES if "mixed_batches" in family.patches}


def _must_keep_step(model: nn.Module, embeds: Tensor) -> bool:
    """Evaluation too gathers sharded weights. A step of decoding has no media on any rank."""
    return model.training or (distributed.is_available() and distributed.is_initialized() and embeds.shape[1] > 1)


def _tied(tensor: Tensor, unused: Iterable[Any]) -> Tensor:
    """The same values, from which the backward reaches `unused` with zeros. Multiplying by 0 would pass on a NaN."""
    zeros = [each[:0].sum().to(tensor) for each in unused if isinstance(each, Tensor) and each.requires_grad]
    return tensor + _VF.stack(zeros).sum() if zeros else tensor


def _features(output: Any) -> list[Any]:
    """Only those that a real image's backward passes, since ZeRO-3 counts a call of the tower for each output there."""
    is_named = isinstance(output, Mapping) and "pooler_output" in output
    return tree_leaves([output["pooler_output"], output.get("deepstack_features")] if is_named else output)


def _hear(model: Any, embeds: Tensor, features: Tensor | None) -> Tensor:
    if features is not None or not _must_keep_step(model, embeds):
        return embeds
    silence = embeds.new_zeros(model.audio_tower.config.num_mel_bins, _BLANK_FRAMES)
    output = model.audio_tower(silence, feature_lens=torch.tensor([_BLANK_FRAMES], device=embeds.device))
    return _tied(embeds, tree_leaves(output))


@dataclass
class _BothKinds:
    """Stands for the pixels of both the images and the videos, up to the calls that encode them."""

    tower: Any
    images: Tensor
    videos: Tensor
    video_grids: Tensor
    video_features: Any = None


def _see(model: Any, embeds: Tensor, images: Any, videos: Any, video_grids: Tensor) -> tuple[Tensor, Any, Any]:
    if not _must_keep_step(model, embeds):
        return embeds, images, videos
    if torch.is_grad_enabled() and not embeds.requires_grad and any(p.requires_grad for p in model.visual.parameters()):
        # A blank is tied on here, but DeepStack's real features enter later: both backwards must come this far.
        embeds = embeds.detach().requires_grad_()
    if images is None and videos is None:
        pixels, grid = blank_image(model.visual, embeds)
        embeds = _tied(embeds, _features(model.visual(pixels, grid_thw=grid)))
    elif images is not None and videos is not None:
        images = videos = _BothKinds(model.visual, images, videos, video_grids)
    return embeds, images, videos


def _hear_and_see(
    model: Any, embeds: Tensor, audio: Tensor | None, images: Any, videos: Any, video_grids: Tensor
) -> tuple[Tensor, Any, Any]:
    return _see(model, _hear(model, embeds, audio), images, videos, video_grids)


def _encode_once(encode: Any, pixels: Any, grids: Tensor, **options: Any) -> Any:
    if not isinstance(pixels, _BothKinds):
        return encode(pixels, grids, **options)
    if pixels.video_features is not None:
        return pixels.video_features
    tower = pixels.tower
    # As bytes, the rows of the two differ in width.
    joined = _VF.cat([normalised(tower, each).to(tower.dtype) for each in (pixels.images, pixels.videos)])
    # Indices that the caller worked out beforehand hold for one kind alone.
    options = {name: value for name, value in options.items() if not name.startswith(("image_", "video_"))}
    features = encode(joined, torch.cat([grids, pixels.video_grids]), **options)
    patches = int(grids.prod(-1).sum())
    tokens = patches // tower.spatial_merge_size**2
    images = len(grids)
    pixels.video_features = _part(features, slice(images, None), slice(tokens, None), slice(patches, None))
    return _part(features, slice(images), slice(tokens), slice(patches))


def _part(output: Any, items: slice, tokens: slice, patches: slice) -> Any:
    def cut(features: Any) -> Any:  # some releases split them by image or video
        return features[tokens if isinstance(features, Tensor) else items]

    if isinstance(output, tuple):  # transformers 4
        return cut(output[0]), [*map(cut, output[1])]
    merged = {"pooler_output": cut(output.pooler_output)}
    if "deepstack_features" in output:
        merged["deepstack_features"] = [*map(cut, output.deepstack_features)]
    states = {name: output.get(name) for name in ("last_hidden_state", "hidden_states")}
    return type(output)(**merged, **tree_map_only(Tensor, lambda state: state[patches], states))


def _feed_each_tower(model: Modeling) -> None:
    path = model.forward("body")
    # Only the rerouted calls understand `_BothKinds`.
    reroute(model.module, path, {"self.get_image_features": _encode_once, "self.get_video_features": _encode_once})
    helper: Callable[..., object]
    if model.family.audio:
        pattern, helper, audio = "if input_features is not None: ...", _hear_and_see, "input_features,"
    else:
        pattern, helper, audio = "if inputs_embeds is None: ...", _see, ""
    rewrite(
        model.module,
        path,
        pattern=pattern,
        template=f"""
            ...
            inputs_embeds, pixel_values, pixel_values_videos = feed_towers(
                self, inputs_embeds, {audio} pixel_values, pixel_values_videos, video_grid_thw
            )
        """,
        helpers={"feed_towers": helper},
    )


def _with_idle_experts(output: Tensor, experts: nn.ModuleList, topk_ids: Tensor) -> Tensor:
    busy = set(topk_ids.flatten().tolist())
    idle = [expert for index, expert in enumerate(experts) if index not in busy]
    return _tied(output, (parameter for expert in idle for parameter in expert.parameters()))


def _keep_idle_experts(model: Modeling) -> None:
    """Stacked experts share one gradient. Where each is a module, as in transformers 4's Omni, an idle one has none."""
    if model.family.moe and not hasattr(model.module, model.name("experts")):
        rewrite(
            model.module,
            model.forward("moe_block"),
            pattern="OUTPUT = OUTPUT.reshape(batch_size, sequence_length, hidden_dim)",
            template="...\nOUTPUT = with_idle_experts(OUTPUT, self.experts, selected_experts)",
            helpers={"with_idle_experts": _with_idle_experts},
        )


def has_ranks_to_keep() -> bool:
    is_wanted = is_on("mixed_batches") and distributed.is_available() and distributed.is_initialized()
    return is_wanted and distributed.get_world_size() > 1


def _can_hang(model: nn.Module) -> bool:
    """A model that only scores, and is whole on each rank, starts no collective."""
    weights = list(model.parameters())
    is_sharded = any(hasattr(weight, name) for weight in weights for name in ("placements", "ds_id", "_fsdp_flattened"))
    return is_sharded or (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))


def require_in_force(module: str, model: nn.Module | None, unknown_models: Iterable[Any] = ()) -> None:
    """Before a first forward. Importing a family that is not covered is no error, since it may not be used."""
    if not has_ranks_to_keep():
        return
    is_at_risk = model is None or _can_hang(model)
    refusals = [why_skipped(patch) for patch in PATCHES if patch.module == module and is_at_risk]
    for outer in unknown_models:
        has_a_known_tower = any(
            type(part).__module__ in _COVERED for part in outer.modules() if hasattr(part, "visual")
        )
        if hasattr(outer.config, "vision_config") and not has_a_known_tower and _can_hang(outer):
            refusals.append(Refusal("absent", "this option", f"does not cover {type(outer).__name__}"))
    if refusal := next(filter(None, refusals), None):
        raise RuntimeError(
            f"accel: mixed_batches=True cannot keep the ranks in step, since {refusal}. Leave the option out, and "
            "give every rank the same kinds of media in each batch"
        )


PATCHES = [
    *per_family("mixed_batches", _feed_each_tower, _keep_idle_experts, opt_in=True, required=True),
    *not_covered("mixed_batches", (family for family in FAMILIES if family.vision)),
]
