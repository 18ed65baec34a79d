from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._models._building import transformers_release
from accel.batching._media import supported
from accel.batching._positions import protected
from accel.batching._sample import IGNORED, Sample, joined_media, read_all
from accel.batching._values import Batch


class Whole(dict[str, Any]):
    """A batch that refuses to be cut by rows, since its position ids and pixels do not have one for each sample.

    accelerate does that to a stream's batches, and the model would broadcast what is left. It makes the pieces
    with the batch's own type, which is how they come to be checked.
    """

    def __init__(self, *args: Any, **inputs: Any) -> None:
        super().__init__(*args, **inputs)
        ids, positions = self.get("input_ids"), self.get("position_ids")
        if not (isinstance(ids, Tensor) and isinstance(positions, Tensor)):
            return
        if positions.shape[:2] not in ((3, *ids.shape[:1]), (4, *ids.shape[:1])):
            raise ValueError(
                "a batch from accel.batching cannot be split or concatenated along its first dimension, which "
                "accelerate does for an IterableDataset. "
                "Pass dispatch_batches=False in accelerator_config, or in DataLoaderConfiguration"
            )


def pack(samples: Iterable[Batch], config: Any) -> dict[str, Any]:
    """Packs several samples into one row, for a forward pass without padding.

    No sample attends to another, and none is trained to predict the first token of the next. Pass the result to the
    model unchanged. If you add an attention mask or a KV cache, transformers lets the samples attend to each other, and
    a patched model raises an error.

    Args:
        samples: The processor's output for each sample. Either all of them or none may have `labels`. Any padding is
            removed.
        config: The model's config object.

    Returns:
        The keyword arguments for the model's forward. `input_ids` and any `labels` have the shape `[1, tokens]`, and
        `position_ids` has the shape `[4, 1, tokens]`. The pixels, grids and audio of the samples are concatenated.

    Raises:
        TypeError: If `samples` is not a list of the processor's outputs.
        ValueError: If the model is not supported, a sample is inconsistent, only some samples have labels, or the
            installed transformers cannot keep these samples apart.
    """
    config = packable(config)
    return in_one_row(read_all(samples, config), config)


def packable(config: Any) -> Any:
    config = supported(config)
    if _is_recurrent(config) and transformers_release() < (5, 20):  # from then on, stock raises rather than do so
        raise ValueError(
            f"cannot pack for {config.model_type}: its linear_attention layers could carry one sample into the next. "
            "Use transformers 5.20 or later, or pad instead, with Collator(fixed_length=True)"
        )
    return config


def _is_recurrent(config: Any) -> bool:
    return "linear_attention" in (getattr(config.text_config, "layer_types", None) or ())


def _require_separate_audio(samples: Sequence[Sample], config: Any) -> None:
    heard = [sample.name for sample in samples if "input_features" in sample.media]
    if heard[1:] and transformers_release() < (5, 17) and "flash" not in str(config.audio_config._attn_implementation):
        raise ValueError(
            f"{heard[0]} and {heard[1]} both have audio, and this release's audio encoder lets clips attend to each "
            "other. Use transformers 5.17 or later, or FlashAttention"
        )


def in_one_row(samples: Sequence[Sample], config: Any) -> dict[str, Any]:
    _require_separate_audio(samples, config)
    # transformers finds the samples by a fourth row of ids, which restarts with each.
    positions = [torch.cat([torch.arange(len(s.ids), device="cpu")[None], s.positions]) for s in samples]
    batch = {
        "input_ids": torch.cat([sample.ids for sample in samples])[None],
        "position_ids": protected(torch.cat(positions, 1)[:, None]),
    }
    if len(samples) > 1:
        # By this, a patched model knows to raise if a mask or a cache would mix the samples.
        lengths = torch.tensor([len(sample.ids) for sample in samples], device="cpu")
        batch["seq_idx"] = torch.repeat_interleave(lengths)[None].int()
        if _is_recurrent(config):  # given both, stock's linear attention keeps the samples apart or raises
            batch["cu_seq_lens_q"] = pad(lengths.cumsum(0), (1, 0)).int()
    if labels := [sample.labels for sample in samples if sample.labels is not None]:
        if unlabelled := [sample.name for sample in samples if sample.labels is None]:
            raise ValueError(f"{unlabelled[0]} has no labels, though others do")
        batch["labels"] = torch.cat(labels)[None].masked_fill(batch["position_ids"][0] == 0, IGNORED)
    return Whole(batch, **joined_media(samples), use_cache=False)
