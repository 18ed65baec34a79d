"""verl's FSDP engine builds logits for the prompts too, and then reads those of the responses.

This can go once its `use_fused_kernels` leaves the prompts out.
"""

import functools
import math
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import scores, why_not_scored
from accel.patches.fingerprints import FINGERPRINTS
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, recognise, splice

_ENGINE = "FSDPEngineWithLMHead"
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
_LOSSES = {"ppo_loss": FINGERPRINTS["verl ppo_loss"], "sft_loss": FINGERPRINTS["verl sft_loss"]}


def _fuse(module: ModuleType) -> None:
    prepare = recognise(module, f"{_ENGINE}.prepare_model_inputs", FINGERPRINTS["verl prepare_model_inputs"])
    recognise(module, f"{_ENGINE}.prepare_model_outputs", FINGERPRINTS["verl prepare_model_outputs"])
    recognise(module, "_scale_logits_by_temperature", FINGERPRINTS["verl _scale_logits_by_temperature"])
    recognise(module, f"{_ENGINE}.forward_step", FINGERPRINTS["verl forward_step"])
    splice(
        module,
        f"{_ENGINE}.forward_step",
        pattern="""
            raw_output = self.module(**model_inputs, use_cache=False)
            model_output = self.prepare_model_outputs(
                output=raw_output, output_args=output_args, micro_batch=micro_batch, logits_processor_func=loss_function
            )
        """,
        refuses="why_not(self, micro_batch)",
        fused="model_output = outputs(self, model_inputs, output_args, micro_batch, loss_function, autocast_dtype)",
        helpers={"why_not": functools.partial(_why_not, prepare), "outputs": _outputs},
    )


def _setting(batch: Any, name: str, default: bool = False) -> bool:
    return bool(sys.modules["verl.utils.tensordict_utils"].get_non_tensor_data(batch, name, default))


def _temperatures(batch: Any) -> Tensor:
    """verl takes a number, or one for each row."""
    distinct: Tensor = torch.as_tensor(batch["temperature"], dtype=torch.float32).unique()
    return distinct


def _why_not(prepare: object, engine: Any, batch: Any) -> Refusal | None:
    if getattr(engine.prepare_model_inputs, "__func__", None) is not prepare:
        return Refusal(
            "replaced", "prepare_model_inputs", "has been replaced, and may lay the tokens out in another way"
        )
    if _setting(batch, "use_fused_kernels"):
        return Refusal("unsupported", "use_fused_kernels", "is on in verl, and scores the prompts too")
    for name in _NEED_LOGITS:
        if _setting(batch, name):
            return Refusal("unsupported", name, "is on in verl, and needs the logits")
    if len(_temperatures(batch)) > 1:
        return Refusal("unsupported", "the rows", "have different temperatures")
    return why_not_scored(engine.module)


def _outputs(
    engine: Any, inputs: dict[str, Any], layout: dict[str, Any], batch: Any, loss_function: Any, dtype: torch.dtype
) -> dict[str, Tensor]:
    """What `prepare_model_outputs` returns. The places that nothing should read are NaN, so that a reader notices."""
    is_read, next_tokens = _places_read(batch, loss_function), layout["input_ids_rmpad_rolled"]
    if is_packed := _setting(batch, "use_remove_padding", True):
        on_this_rank = pad(is_read, (0, layout["pad_size"]))
        if engine.use_ulysses_sp:
            on_this_rank = sys.modules["verl.utils.ulysses"].slice_input_tensor(on_this_rank, dim=0, padding=False)
        targets = next_tokens.masked_fill(~on_this_rank, -100)[None]
    else:
        real = inputs["attention_mask"].bool()
        targets = next_tokens.new_full(real.shape, -100).masked_scatter(real, next_tokens.masked_fill(~is_read, -100))
    temperature = _temperatures(batch).clamp(min=1e-8).to(dtype).item()  # verl rounds it to the logits' dtype
    entropy = _setting(batch, "calculate_entropy")
    found = scores(engine.module, inputs | {"use_cache": False}, targets, temperature=temperature, entropy=entropy)

    def by_sample(values: Tensor) -> Tensor:
        flat = engine._gather_and_unpad_packed(values[0], layout["pad_size"]) if is_packed else values[real]
        nested: Tensor = torch.nested.nested_tensor_from_jagged(
            flat.masked_fill(~is_read, math.nan), batch["input_ids"].offsets()
        )
        return nested

    named = {"log_probs": found.logprobs, "entropy": found.entropy}
    return {name: by_sample(values) for name, values in named.items() if values is not None}


def _places_read(batch: Any, loss_function: Any) -> Tensor:
    """For each token of the batch, end to end: whether the loss or the trainer reads what is predicted from it."""
    tokens: Tensor = batch["input_ids"].values()
    while isinstance(loss_function, functools.partial):
        loss_function = loss_function.func
    if not _setting(batch, "return_model_output"):
        if _is_stock(loss_function, "sft_loss"):
            return torch.roll(batch["loss_mask"].values(), -1) != 0
        if (loss_function is None or _is_stock(loss_function, "ppo_loss")) and _has_responses(batch):
            # verl's own slicing picks the places' numbers. They start at 1, since it pads with 0.
            numbers = torch.arange(len(tokens) + 1, device=tokens.device)
            picked = sys.modules["verl.workers.utils.padding"].no_padding_2_padding(numbers[1:], batch)
            return torch.zeros_like(numbers).index_fill(0, picked.flatten(), 1)[1:].bool()
    note_refusal("fused_loss", Refusal("unsupported", "the caller", "may read any log-prob, so prompts are scored too"))
    return torch.ones_like(tokens, dtype=torch.bool)


def _has_responses(batch: Any) -> bool:
    keys = set(batch.keys())
    return {"prompts", "responses"} <= keys and (batch["prompts"].is_nested or "attention_mask" in keys)


def _is_stock(loss_function: object, name: str) -> bool:
    """Whether it is verl's loss of that name, with the code of which accel knows what it reads."""
    losses = sys.modules.get("verl.workers.utils.losses")
    if losses is None or loss_function is not getattr(losses, name, ...):
        return False
    try:
        return recognise(losses, name, _LOSSES[name]) is loss_function
    except Unavailable:
        return False


PATCHES = [Patch("fused_loss", "verl.workers.engine.fsdp.transformer_impl", _fuse, ops=("cross_entropy",))]
