import operator
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

Grids = Iterable[Iterable[int]] | None


@dataclass(frozen=True, kw_only=True)
class Flops:
    """Floating-point operations in matrix products, by part of the model."""

    text_linear: int
    text_attention: int
    lm_head: int
    vision_linear: int
    vision_attention: int

    @property
    def total(self) -> int:
        return int(sum(astuple(self)))


def count(
    config: Any,
    seq_lens: Iterable[int],
    image_grid_thw: Grids = None,
    video_grid_thw: Grids = None,
    *,
    backward: bool = True,
    frozen_vision: bool = False,
    frozen_text: bool = False,
) -> Flops:
    """The work of a forward and a `backward`, with causal attention halved and nothing recomputed.

    `config` is the model's, or its config.json as a dict. `seq_lens` has the length of each sample, without
    padding and with its visual tokens. The grids are the processor's. A frozen tower has no backward. Frozen
    text, as under LoRA, passes gradients through but takes none for its weights.
    """
    if (model_type := _get(config, "model_type", None)) not in ("qwen3_vl", "qwen3_vl_moe"):
        raise ValueError(f"flops.count takes the whole config of a qwen3_vl or qwen3_vl_moe model, not of {model_type}")
    lengths = _sizes("seq_lens", seq_lens)
    grids = [*_grids("image_grid_thw", image_grid_thw), *_grids("video_grid_thw", video_grid_thw)]
    text, vision = _get(config, "text_config"), _get(config, "vision_config")

    # A product costs 2 per multiplication. Its backward is one more such product for each of its two factors.
    text_passes = 1 if not backward else 2 if frozen_text else 3
    vision_passes = 3 if backward and not frozen_vision else 1
    hidden, vision_hidden = _get(text, "hidden_size"), _get(vision, "hidden_size")
    attention_width = _get(text, "num_hidden_layers") * _get(text, "num_attention_heads") * _head_dim(text)
    embedding, per_patch = _vision_weights(vision)
    patches, patch_pairs = sum(t * h * w for t, h, w in grids), sum(t * (h * w) ** 2 for t, h, w in grids)
    return Flops(
        text_linear=2 * text_passes * sum(lengths) * _text_weights(text),
        text_attention=2 * (3 if backward else 1) * sum(n * n for n in lengths) * attention_width,
        lm_head=2 * text_passes * sum(lengths) * hidden * _get(text, "vocab_size"),
        # Pixels need no gradient.
        vision_linear=2 * patches * (vision_passes * per_patch + min(vision_passes, 2) * embedding),
        vision_attention=4 * vision_passes * patch_pairs * _get(vision, "depth") * vision_hidden,
    )


def _head_dim(text: Any) -> int:
    return int(_get(text, "head_dim", None) or _get(text, "hidden_size") // _get(text, "num_attention_heads"))


def _text_weights(text: Any) -> int:
    """Those that one token is multiplied by."""
    experts = _get(text, "num_experts", 0) or _get(text, "num_local_experts", 0)
    dense_layers, step = _get(text, "mlp_only_layers", None) or (), _get(text, "decoder_sparse_step", 1)
    columns = 0
    for layer in range(_get(text, "num_hidden_layers")):
        columns += 2 * _head_dim(text) * (_get(text, "num_attention_heads") + _get(text, "num_key_value_heads"))
        if experts and layer not in dense_layers and (layer + 1) % step == 0:
            columns += experts + 3 * _get(text, "num_experts_per_tok") * _get(text, "moe_intermediate_size")
        else:
            columns += 3 * _get(text, "intermediate_size")
    return int(columns * _get(text, "hidden_size"))


def _vision_weights(vision: Any) -> tuple[int, int]:
    """Those that one patch is multiplied by: in the embedding, and after it."""
    hidden = _get(vision, "hidden_size")
    pixels = _get(vision, "in_channels", 3) * _get(vision, "temporal_patch_size") * _get(vision, "patch_size") ** 2
    block = 4 * hidden + 2 * _get(vision, "intermediate_size")
    # A merger works on a square of patches at once.
    merger = hidden * _get(vision, "spatial_merge_size") ** 2 + _get(vision, "out_hidden_size")
    mergers = 1 + len(_get(vision, "deepstack_visual_indexes"))
    return pixels * hidden, hidden * (_get(vision, "depth") * block + mergers * merger)


def _get(config: Any, name: str, default: Any = ...) -> Any:
    value = config.get(name, default) if isinstance(config, Mapping) else getattr(config, name, default)
    if value is ...:
        raise ValueError(f"the config has no {name}")
    return value


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _sizes(name: str, values: Any) -> list[int]:
    try:
        sizes = [operator.index(value) for value in _listed(values)]
    except TypeError:
        raise TypeError(f"{name} must be a list of integers, not {values!r}") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} holds a negative number: {min(sizes)}")
    return sizes


def _grids(name: str, grids: Grids) -> list[list[int]]:
    rows = [_sizes(f"each row of {name}", row) for row in ([] if grids is None else _listed(grids))]
    if any(len(row) != 3 for row in rows):
        raise ValueError(f"each row of {name} must be frames, height and width, in patches")
    return rows
