import operator
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

from accel.flops import _towers
from accel.flops._config import delta_nets, get, is_hybrid, parts

Grids = Iterable[Iterable[int]] | None


@dataclass(frozen=True, kw_only=True)
class Flops:
    """The floating-point operations in the matrix products of a step, for each part of the model.

    Attributes:
        text_linear: The linear layers of the text model, including its MLPs or experts.
        text_attention: The attention scores and weighted sums of the text model.
        lm_head: The LM head.
        vision_linear: The patch embedding, linear layers and mergers of the vision encoder.
        vision_attention: The attention of the vision encoder.
        audio_linear: The convolutions and linear layers of the audio encoder.
        audio_attention: The attention of the audio encoder.
        delta_rule: The recurrence in the linear-attention layers of Qwen3.5.
    """

    text_linear: int
    text_attention: int
    lm_head: int
    vision_linear: int
    vision_attention: int
    audio_linear: int = 0
    audio_attention: int = 0
    delta_rule: int = 0

    @property
    def total(self) -> int:
        """The sum of all parts."""
        return int(sum(astuple(self)))


def count(
    config: Any,
    seq_lens: Iterable[int],
    image_grid_thw: Grids = None,
    video_grid_thw: Grids = None,
    *,
    audio_lengths: Iterable[int] | None = None,
    labelled_tokens: int | None = None,
    backward: bool = True,
    frozen_vision: bool = False,
    frozen_audio: bool = False,
    frozen_text: bool = False,
) -> Flops:
    """Counts the FLOPs of one forward and backward pass over a batch.

    Only matrix products are counted, and causal attention counts as half of full attention. LoRA adapters and the
    recomputation of gradient checkpointing are left out. The delta rule of Qwen3.5 is counted as the recurrence that
    defines it, without the extra work of chunked kernels.

    Args:
        config: The config of the whole model, or its `config.json` as a dict. The supported models are Qwen3-VL, the
            thinker of Qwen3-Omni, Qwen3.5, Qwen3, Qwen2 and Llama.
        seq_lens: The number of tokens in each sample, including its image, video and audio tokens but no padding.
        image_grid_thw: The processor's grid of shape `[images, 3]`, with the frames, height and width in patches.
        video_grid_thw: The processor's grid of shape `[videos, 3]`, in the same units.
        audio_lengths: The number of mel frames in each audio clip.
        labelled_tokens: The number of tokens that pass through the LM head. Give it when a fused loss skips the
            unlabelled tokens. By default, all tokens count.
        backward: Whether to count the backward pass too.
        frozen_vision: Whether the vision encoder is frozen, and so has no backward pass.
        frozen_audio: Whether the audio encoder is frozen, and so has no backward pass.
        frozen_text: Whether the text model and LM head are frozen, as under LoRA. Their backward pass then computes the
            gradients of activations, but not of weights.

    Returns:
        The FLOPs of each part of the model. Its `total` is their sum.

    Raises:
        TypeError: If a length, a grid or `labelled_tokens` does not consist of integers.
        ValueError: If the config is unsupported or incomplete, a size is out of range, or the model does not take the
            kind of media that is given.

    Example::

        step = accel.flops.count(model.config, [1200, 800], batch["image_grid_thw"])
        print(step.total)
    """
    text, vision, audio = parts(config)
    lengths, clips = (
        _sizes("seq_lens", seq_lens),
        _sizes("audio_lengths", [] if audio_lengths is None else audio_lengths),
    )
    grids = [*_grids("image_grid_thw", image_grid_thw), *_grids("video_grid_thw", video_grid_thw)]
    if (grids and vision is None) or (clips and audio is None):
        raise ValueError(f"a {get(config, 'model_type')} model takes no {'audio' if clips else 'images or video'}")
    head_rows = sum(lengths) if labelled_tokens is None else _rows(labelled_tokens, sum(lengths))

    # A matmul costs 2 per multiplication. Its backward is one more such matmul for each of its two factors.
    text_passes = 1
    if backward:  # the inputs' gradients, and the weights' unless they are frozen
        text_passes += 1 if frozen_text else 2
    weightless_passes = 3 if backward else 1
    attention_width = _attention_layers(text) * get(text, "num_attention_heads") * head_dim(text)
    vision_tower = _towers.Tower() if vision is None else _towers.vision(vision, grids, deepstack=not is_hybrid(text))
    audio_tower = _towers.Tower() if audio is None else _towers.audio(audio, clips)
    vision_linear, vision_attention = vision_tower.flops(trained=backward and not frozen_vision)
    audio_linear, audio_attention = audio_tower.flops(trained=backward and not frozen_audio)
    return Flops(
        text_linear=2 * text_passes * sum(lengths) * text_weights(text),
        text_attention=2 * weightless_passes * sum(n * n for n in lengths) * attention_width,
        lm_head=2 * text_passes * head_rows * get(text, "hidden_size") * get(text, "vocab_size"),
        vision_linear=vision_linear,
        vision_attention=vision_attention,
        audio_linear=audio_linear,
        audio_attention=audio_attention,
        # Each token reads the state with its key, writes to it, and reads it with its query.
        delta_rule=2 * weightless_passes * sum(lengths) * 3 * _state_size(text),
    )


def head_dim(text: Any) -> int:
    return int(get(text, "head_dim", None) or get(text, "hidden_size") // get(text, "num_attention_heads"))


def text_weights(text: Any) -> int:
    """Those that one token is multiplied by."""
    weights = _attention_layers(text) * _attention_weights(text) + _mlp_weights(text)
    return weights + delta_nets(text) * _delta_net_weights(text) if is_hybrid(text) else weights


def _attention_layers(text: Any) -> int:
    return int(get(text, "num_hidden_layers") - delta_nets(text))


def _attention_weights(text: Any) -> int:
    heads = get(text, "num_attention_heads")
    gates = heads if is_hybrid(text) else 0
    columns = head_dim(text) * (2 * heads + gates + 2 * (get(text, "num_key_value_heads", None) or heads))
    return int(columns * get(text, "hidden_size"))


def _delta_net_weights(text: Any) -> int:
    heads = get(text, "linear_num_value_heads")
    keys = get(text, "linear_num_key_heads") * get(text, "linear_key_head_dim")
    values = heads * get(text, "linear_value_head_dim")
    qkv = 2 * keys + values
    columns = qkv + 2 * values + 2 * heads  # with the gate and the output, and each head's decay and step size
    return int(columns * get(text, "hidden_size") + qkv * get(text, "linear_conv_kernel_dim"))


def _state_size(text: Any) -> int:
    """Of all delta nets together."""
    if not is_hybrid(text):
        return 0
    of_a_head = get(text, "linear_key_head_dim") * get(text, "linear_value_head_dim")
    return int(delta_nets(text) * get(text, "linear_num_value_heads") * of_a_head)


def _mlp_weights(text: Any) -> int:
    """Of all layers together."""
    experts = get(text, "num_experts", 0) or get(text, "num_local_experts", 0)
    dense_layers, step = get(text, "mlp_only_layers", None) or (), get(text, "decoder_sparse_step", 1)
    # The shared expert has a gate of one column.
    shared = 3 * get(text, "shared_expert_intermediate_size") + 1 if experts and is_hybrid(text) else 0
    columns = 0
    for layer in range(get(text, "num_hidden_layers")):
        if experts and layer not in dense_layers and (layer + 1) % step == 0:
            columns += experts + shared + 3 * get(text, "num_experts_per_tok") * get(text, "moe_intermediate_size")
        else:
            columns += 3 * get(text, "intermediate_size")
    return int(columns * get(text, "hidden_size"))


def _rows(labelled: Any, tokens: int) -> int:
    try:
        rows = operator.index(labelled)
    except TypeError:
        raise TypeError(f"labelled_tokens must be one integer for the whole batch, not {labelled!r}") from None
    if not 0 <= rows <= tokens:
        raise ValueError(f"labelled_tokens is {rows}, but must be from 0 to {tokens}, the sum of seq_lens")
    return rows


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
