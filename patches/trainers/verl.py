"""verl's FSDP engine builds logits for the prompts too, and then reads those of the responses.

This can go once its `use_fused_kernels` leaves the prompts out.
"""

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import (
    Draws,
    Probe,
    Results,
    assign,
    locate,
    require_confined,
    require_no_effects,
    require_statements,
    scores,
    why_not_scored,
)
from accel.patches.trainers.releases import VERL
from accel.patches.trainers.stand_ins import VOCAB, Bigrams, plain_scores, with_globals
from accel.plugin import Patch, Refusal, note_refusal, splice

_MODULE, _LOSSES = "verl.workers.engine.fsdp.transformer_impl", "verl.workers.utils.losses"
_ENGINE = "FSDPEngineWithLMHead"
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
_SKIPPED = """
    raw_output = self.module(**model_inputs, use_cache=False)
    model_output = self.prepare_model_outputs(
        output=raw_output, output_args=output_args, micro_batch=micro_batch, logits_processor_func=loss_function
    )
"""
# The prompts' log-probs are not computed, so the output may only go to the loss, and back to the caller.
_READERS = (
    "loss_function(model_output=model_output, data=micro_batch, dp_group=__)",
    "{'model_output': model_output}",
    "{'model_output': detach_tree(model_output)}",
    "model_output = {__: __ for __, __ in model_output.items()}",
)
_known_losses: dict[str, object] = {}  # verl's own, once it is confirmed which log-probs they read


def _fuse(module: ModuleType) -> None:
    step = f"{_ENGINE}.forward_step"
    require_statements(module, step, "model_inputs, output_args = self.prepare_model_inputs(micro_batch=micro_batch)")
    require_confined(module, step, "output_args", _SKIPPED, "output_args[__]")
    require_confined(module, step, "raw_output", _SKIPPED)
    require_confined(module, step, "model_output", *_READERS)
    require_no_effects(module, f"{_ENGINE}.prepare_model_outputs")
    prepare = locate(module, f"{_ENGINE}.prepare_model_inputs")
    probe = Probe("prepare_model_outputs", functools.partial(_both, module))
    splice(
        module,
        step,
        pattern=_SKIPPED,
        refuses="why_not(self, micro_batch)",
        fused="model_output = outputs(self, model_inputs, output_args, micro_batch, loss_function)",
        helpers={"why_not": functools.partial(_why_not, prepare, probe), "outputs": _outputs_that_are_read},
    )


def _setting(batch: Any, name: str, default: bool = False) -> bool:
    return bool(sys.modules["verl.utils.tensordict_utils"].get_non_tensor_data(batch, name, default))


def _temperatures(batch: Any) -> Tensor:
    """verl takes a number, or one for each row."""
    distinct: Tensor = torch.as_tensor(batch["temperature"], dtype=torch.float32).unique()
    return distinct


def _why_not(prepare: object, probe: Probe, engine: Any, batch: Any) -> Refusal | None:
    if getattr(engine.prepare_model_inputs, "__func__", None) is not prepare:
        return Refusal(
            "replaced", "prepare_model_inputs", "has been replaced, so accel cannot rely on the order of the tokens"
        )
    if _setting(batch, "use_fused_kernels"):
        return Refusal(
            "unsupported",
            "use_fused_kernels",
            "is on, so verl runs its own fused loss, which also scores the prompts (turn it off to use accel's)",
        )
    for name in _NEED_LOGITS:
        if _setting(batch, name):
            return Refusal("unsupported", name, "is on in verl, and needs the full logits")
    if len(temperatures := _temperatures(batch)) > 1:
        return Refusal("unsupported", "the sequences", "of a micro-batch have different temperatures")
    variant = temperatures.item() == 1, repr(engine.engine_config), _switches(batch)
    return why_not_scored(engine.module) or probe.why_not(batch["input_ids"].device, variant, engine, batch)


def _switches(batch: Any) -> frozenset[tuple[str, bool]]:
    """Each entry's name, and whether it is on. A setting that a later release adds is then probed when it is used."""
    values = {name: getattr(entry, "data", None) for name, entry in batch.items() if not isinstance(entry, Tensor)}
    is_on = {name: isinstance(value, int | float | str) and bool(value) for name, value in values.items()}
    return frozenset((name, is_on.get(name, True)) for name in batch.keys())  # noqa: SIM118


def _outputs_that_are_read(
    engine: Any, inputs: dict[str, Any], layout: dict[str, Any], batch: Any, loss_function: Any
) -> dict[str, Tensor]:
    return _outputs(engine, inputs, layout, batch, _places_read(batch, loss_function))


def _outputs(
    engine: Any,
    inputs: dict[str, Any],
    layout: dict[str, Any],
    batch: Any,
    is_read: Tensor,
    scores: Callable[..., Any] = scores,
    gather: Callable[..., Tensor] | None = None,
) -> dict[str, Tensor]:
    """What `prepare_model_outputs` returns. The places that nothing should read are NaN, so that a reader notices."""
    next_tokens, padding = layout["input_ids_rmpad_rolled"], layout.get("pad_size", 0)
    ulysses = sys.modules["verl.utils.ulysses"]
    if is_packed := _setting(batch, "use_remove_padding", True):
        on_this_rank = pad(is_read, (0, padding))
        if engine.use_ulysses_sp:
            on_this_rank = ulysses.slice_input_tensor(on_this_rank, dim=0, padding=False)
        targets = next_tokens.masked_fill(~on_this_rank, -100)[None]
    else:
        real = inputs["attention_mask"].bool()
        targets = next_tokens.new_full(real.shape, -100).masked_scatter(real, next_tokens.masked_fill(~is_read, -100))
    kind = targets.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    temperature = _temperatures(batch).clamp(min=1e-8).to(dtype).item()  # verl rounds it to the logits' dtype
    entropy = _setting(batch, "calculate_entropy")
    found = scores(engine.module, inputs | {"use_cache": False}, targets, temperature=temperature, entropy=entropy)

    def by_sample(values: Tensor) -> Tensor:
        flat = values[0] if is_packed else values[real]
        if is_packed and engine.use_ulysses_sp:
            flat = (gather or ulysses.gather_outputs_and_unpad)(flat, gather_dim=0, unpad_dim=0, padding_size=padding)
        nested: Tensor = torch.nested.nested_tensor_from_jagged(
            flat[: len(is_read)].masked_fill(~is_read, math.nan), batch["input_ids"].offsets()
        )
        return nested

    named = {"log_probs": found.logprobs, "entropy": found.entropy}
    return {name: by_sample(values) for name, values in named.items() if values is not None}


def _both(module: ModuleType, draws: Draws, engine: Any, batch: Any) -> tuple[Results, Results]:
    """With the run's own settings and lengths, and other tokens. On the host, a stray index raises a plain error."""
    batch = batch.exclude("multi_modal_inputs").to("cpu", non_blocking=False)
    offsets = batch["input_ids"].offsets()
    tokens = draws.integers(VOCAB, int(offsets[-1])).cpu()
    batch["input_ids"] = torch.nested.nested_tensor_from_jagged(tokens, offsets)
    engine = _kept_to_this_rank(module, engine, draws.device)
    inputs, layout = engine.prepare_model_inputs(micro_batch=batch)
    if _setting(batch, "use_remove_padding", True):  # under Ulysses, only this is sure to have the rank's length
        inputs |= {"input_ids": layout["input_ids_rmpad_rolled"][None].roll(1)}
    engine.module, is_read = Bigrams(draws), tokens % 4 > 0
    ours = _outputs(engine, inputs, layout, batch, is_read, plain_scores, _gathered_alone)
    theirs = engine.prepare_model_outputs(
        output=engine.module(**inputs), output_args=layout, micro_batch=batch, logits_processor_func=None
    )

    def where_read(outputs: dict[str, Any]) -> Results:
        found = {name: each.values()[is_read] if name in ours else each for name, each in outputs.items()}
        return found | {"the offsets": outputs["log_probs"].offsets()}

    return where_read(ours), where_read(theirs)


def _kept_to_this_rank(module: ModuleType, engine: Any, device: torch.device) -> Any:
    """A copy of the engine for the host, which compiles nothing and exchanges nothing."""

    def on_the_device(logits: Tensor, labels: Tensor, **options: Any) -> Any:
        """verl picks a card's kernel wherever one is installed."""
        labels = torch.arange(logits.shape[-1])[labels]  # which raises for a stray label
        return module.logprobs_from_logits(logits=logits.to(device), labels=labels.to(device), **options).cpu()

    engine = copy.copy(engine)
    engine.compute_entropy_from_logits = inspect.unwrap(engine.compute_entropy_from_logits)
    names = {"gather_outputs_and_unpad": _gathered_alone, "logprobs_from_logits": on_the_device}
    for name in dir(type(engine)):
        method = inspect.getattr_static(engine, name)
        if inspect.isfunction(method) and method.__globals__ is vars(module) and name not in vars(engine):
            setattr(engine, name, MethodType(with_globals(method, **names), engine))
    return engine


def _gathered_alone(values: Tensor, gather_dim: int, unpad_dim: int, padding_size: int) -> Tensor:
    """Ulysses' gather, as if the other ranks had zeros."""
    ulysses = sys.modules["verl.utils.ulysses"]
    rank, size = ulysses.get_ulysses_sequence_parallel_rank(), ulysses.get_ulysses_sequence_parallel_world_size()
    whole = torch.cat([values * (each == rank) for each in range(size)], gather_dim)
    return whole.narrow(unpad_dim, 0, whole.shape[unpad_dim] - padding_size)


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
    note_refusal(
        "fused_loss",
        Refusal("unsupported", "the caller", "may read the log-prob of any token, so the prompts are scored too"),
    )
    return torch.ones_like(tokens, dtype=torch.bool)


def _has_responses(batch: Any) -> bool:
    keys = set(batch.keys())
    return {"prompts", "responses"} <= keys and (batch["prompts"].is_nested or "attention_mask" in keys)


def _is_stock(loss_function: object, name: str) -> bool:
    return loss_function is _known_losses.get(name, ...)


def _confirm_ppo_loss(module: ModuleType) -> None:
    entropy = """
        ENTROPY = model_output.get("entropy", None)
        if ENTROPY is not None:
            ENTROPY = no_padding_2_padding(ENTROPY, data)
    """
    require_confined(module, "ppo_loss", "model_output", "no_padding_2_padding(model_output[__], data)", entropy)
    assign(_known_losses, "ppo_loss", module.ppo_loss)


def _confirm_sft_loss(module: ModuleType) -> None:
    confined = functools.partial(require_confined, module, "sft_loss")
    masked, shifted = (
        "masked_sum(log_prob_flatten, loss_mask_flatten)",
        "loss_mask_flatten = torch.roll(loss_mask_flatten, shifts=-1, dims=0)",
    )
    require_statements(
        module, "sft_loss", "loss_mask = data['loss_mask']", "loss_mask_flatten = loss_mask.values()", shifted
    )
    confined("model_output", "log_prob = model_output['log_probs']")
    confined("log_prob", "log_prob_flatten = log_prob.values()", "masked_sum(log_prob, response_mask)")
    confined("log_prob_flatten", masked)
    confined("loss_mask_flatten", shifted, masked, "loss_mask_flatten.sum()")
    assign(_known_losses, "sft_loss", module.sft_loss)


_patch = functools.partial(Patch, "fused_loss", ops=("cross_entropy",), tested_with=VERL)
PATCHES = [
    _patch(_MODULE, _fuse, without="verl builds the logits of every token, prompts included"),
    _patch(_LOSSES, _confirm_ppo_loss, without="the LM head also scores the prompts in the policy update"),
    _patch(_LOSSES, _confirm_sft_loss, without="the LM head also scores the prompts in SFT"),
]
