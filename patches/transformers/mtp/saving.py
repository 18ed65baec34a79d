"""`save_pretrained` writes the MTP head of the checkpoint that the model came from.

Stock drops it, and the config goes on declaring it. This can go once transformers loads the head.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from accel._internal import declared_layers, keep, kept_tensors, mtp_family, refusal_in, unquantised, warn_once
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Refusal, Unavailable, note_refusal, reroute, rewrite

_MODELS = "transformers.modeling_utils"
_SPLIT = """
    SPLIT = split_torch_state_dict_into_shards(
        state_dict, filename_pattern=filename_pattern, max_shard_size=max_shard_size
    )
"""
_DISTRIBUTED = Refusal("sharded", "distributed_checkpoint", "saves only the model's own modules")


def _note_the_files(model: Any, files: list[str] | None) -> None:
    if files and mtp_family(model):
        with suppress(Exception):  # stock is about to say what is wrong with them
            keep(model, files)


def _lacks_a_head(model: Any) -> bool:
    """One that is being trained is in the state dict."""
    return bool(mtp_family(model)) and "mtp" not in model._modules


def _with_the_head(model: Any, tensors: dict[str, Tensor], folder: object, is_an_adapter: bool) -> dict[str, Tensor]:
    """The names are the checkpoint's by now, and nothing has been written over its weights."""
    if is_an_adapter or not tensors or not _lacks_a_head(model):  # a rank that does not write has no tensors
        return tensors
    try:
        head = kept_tensors(model)
    except Unavailable as error:
        _note_the_loss(model, folder, refusal_in(error, "the MTP head"))
        return tensors
    if not getattr(model.config, "quantization_config", None):
        head = unquantised(head)
    return dict(tensors) | {name: tensor for name, tensor in head.items() if name not in tensors}


def _save_distributed(save: Callable[..., Any], model: Any, folder: object, *args: Any, **options: Any) -> Any:
    if _lacks_a_head(model):
        _note_the_loss(model, folder, _DISTRIBUTED)
    return save(model, folder, *args, **options)


def _note_the_loss(model: Any, folder: object, refusal: Refusal) -> None:
    if declared_layers(model):
        note_refusal("mtp", refusal._replace(cause="failed"))
        warn_once(
            f"{folder} is saved without the MTP head that its config declares, since {refusal}. To make the config "
            "match, set mtp_num_hidden_layers to 0 in the text model's config"
        )


def _watch_the_loading(_: Modeling) -> None:
    module, path = sys.modules[_MODELS], "PreTrainedModel._load_pretrained_model"
    template = "note_the_files(model, checkpoint_files)\n..."
    rewrite(module, path, template=template, helpers={"note_the_files": _note_the_files})


def _save_the_head(_: Modeling) -> None:
    module, path = sys.modules[_MODELS], "PreTrainedModel.save_pretrained"
    template = "state_dict = with_the_head(model_to_save, state_dict, save_directory, _hf_peft_config_loaded)\n..."
    rewrite(module, path, pattern=_SPLIT, template=template, helpers={"with_the_head": _with_the_head})
    reroute(module, path, {"self.save_distributed_checkpoint": _save_distributed}, optional=True)


PATCHES = [*per_family("mtp", _watch_the_loading, _save_the_head)]
