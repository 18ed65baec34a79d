"""The sizes in a model's config, which may be an object or its config.json as a dict."""

import reprlib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from accel._models._families import FAMILIES, find_family

# Far beyond any model. They keep a damaged config from giving nonsense, or a loop over its layers from never ending.
_DEPTH, _WIDTH = range(10_001), range(1, (1 << 24) + 1)
_WIDTH_OR_NONE = range(_WIDTH.stop)  # 0 stands for a part that the model lacks, or for the usual value
SIZES = {
    **dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers"], _DEPTH),
    **dict.fromkeys(["hidden_size", "vocab_size", "num_attention_heads", "decoder_sparse_step"], _WIDTH),
    **dict.fromkeys(["intermediate_size", "head_dim", "num_key_value_heads", "embed_dim"], _WIDTH_OR_NONE),
    **dict.fromkeys(["num_experts", "num_local_experts", "num_experts_per_tok"], _WIDTH_OR_NONE),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], _WIDTH_OR_NONE),
    **dict.fromkeys(["linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"], _WIDTH),
    **dict.fromkeys(["linear_num_value_heads", "linear_value_head_dim", "full_attention_interval"], _WIDTH),
    **dict.fromkeys(["num_heads", "out_hidden_size", "in_channels", "patch_size", "temporal_patch_size"], _WIDTH),
    "spatial_merge_size": range(1, 33),
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "output_dim", "downsample_hidden_size"], _WIDTH),
    **dict.fromkeys(["num_mel_bins", "n_window", "n_window_infer"], _WIDTH),
}
_LISTS_OF_LAYERS = ("mlp_only_layers", "deepstack_visual_indexes")


def get(config: Any, name: str, default: Any = ...) -> Any:
    """A null counts as absent."""
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    if value is None:
        if default is ...:
            raise ValueError(f"the config has no {name}")
        return default
    if allowed := SIZES.get(name):
        if not _is_in(allowed, value):
            wanted = f"a whole number from {allowed[0]} to {allowed[-1]}"
            raise ValueError(f"the config's {name} must be {wanted}, not {reprlib.repr(value)}")
        return int(value)
    if name in _LISTS_OF_LAYERS and not _lists_layers(value):
        raise ValueError(f"the config's {name} must be a list of layer indices, not {reprlib.repr(value)}")
    return value


def _is_in(allowed: range, value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return bool(is_number and allowed[0] <= value <= allowed[-1] and value % 1 == 0)


def _lists_layers(value: Any) -> bool:
    return isinstance(value, Collection) and all(isinstance(index, Integral) for index in value)


def parts(config: Any) -> tuple[Any, Any, Any]:
    """The configs of the text model, and of the vision and audio towers or None. Omni's are its thinker's."""
    model_type = get(config, "model_type", None)
    family = find_family(model_type)
    if family is None or not family.flops:
        known = ", ".join(each.model_type for each in FAMILIES if each.flops)
        raise ValueError(f"flops.count does not support {model_type}. Pass the whole config of one of {known}")
    if not family.vision:
        if get(config, "use_sliding_window", False):
            raise ValueError("flops.count does not support sliding-window attention")
        return config, None, None
    config = get(config, "thinker_config", config)
    text, audio = get(config, "text_config"), get(config, "audio_config") if family.audio else None
    if family.recurrent:
        get(text, "linear_num_value_heads")  # by which `is_hybrid` knows it
    return text, get(config, "vision_config"), audio


def is_hybrid(text: Any) -> bool:
    """Whether it is Qwen3.5's: with delta nets, a gate on its attention, and a shared expert beside any others."""
    return bool(get(text, "linear_num_value_heads", 0))


def delta_nets(text: Any) -> int:
    """How many layers have one in place of attention."""
    if not is_hybrid(text):
        return 0
    layers: int = get(text, "num_hidden_layers")
    kinds = get(text, "layer_types", None)
    if kinds is None:
        return layers - layers // int(get(text, "full_attention_interval", 4))
    if not isinstance(kinds, list | tuple) or len(kinds) < layers:
        raise ValueError(f"the config's layer_types must list its {layers} layers, not {reprlib.repr(kinds)}")
    return kinds[:layers].count("linear_attention")
