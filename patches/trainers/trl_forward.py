"""TRL's fused forward around a stand-in for the model, which shows what the patches of trl.py change in it."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from accel._internal import Draws, Labels, Results, current
from accel.patches.trainers.stand_ins import VOCAB, with_globals

_SHAPE, _WIDTH = (2, 7), 8


def with_and_without_picking(draws: Draws, add_head: FunctionType, function: object) -> tuple[Results, Results]:
    """`_use_triton` must do nothing but pick the labelled rows."""
    run = _runner(draws)
    picking = with_globals(add_head, _use_triton=lambda device: True, _ChunkedLogProbFunction=function)
    stock = with_globals(add_head, _use_triton=lambda device: False, _ChunkedLogProbFunction=function)
    return run(picking), run(stock)


def with_and_without_labels(draws: Draws, add_head: FunctionType) -> tuple[Results, Results]:
    """The forward must read only the positions that the entered labels score. `add_head` has the patch."""
    run = _runner(draws)
    return run(add_head), run(with_globals(add_head))


def as_gathered(weight: Tensor) -> Tensor:
    """Under ZeRO-3, TRL asks any head's weight whether it has to be gathered."""
    if zero := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
        weight.ds_status = zero.ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    return weight


def _runner(draws: Draws) -> Callable[[FunctionType], Results]:
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutputWithPast

    hidden, weight, ids = draws.floats(*_SHAPE, _WIDTH), draws.floats(VOCAB, _WIDTH), draws.integers(VOCAB, *_SHAPE)
    labels = ids.masked_fill(torch.arange(_SHAPE[1], device=ids.device) % 3 < 2, -100)

    class Backbone(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            entered = current(Labels)
            return BaseModelOutputWithPast(hidden * entered.scored()[..., None] if entered else hidden.clone())

    class Model(PreTrainedModel):  # type: ignore[misc]
        base_model_prefix = "model"

        def __init__(self) -> None:
            super().__init__(PretrainedConfig(vocab_size=VOCAB, hidden_size=_WIDTH))
            self.model, self.lm_head = Backbone(), nn.Module()
            self.lm_head.register_buffer("weight", as_gathered(weight))
            self.lm_head.register_buffer("bias", None)
            self.lm_head.register_parameter("anchor", nn.Parameter(weight.detach()))  # for `device` and `dtype`

        def get_output_embeddings(self) -> nn.Module:
            return self.lm_head

    def run(add_head: FunctionType) -> Results:
        add_head(model := Model())
        calls = {"labels": {"labels": labels}, "shift_labels": {"labels": ids, "shift_labels": labels}}
        return {
            f"{name} for {kind}": value
            for kind, given in calls.items()
            for name, value in model(input_ids=ids, fused_lm_head=True, **given).items()
            if isinstance(value, Tensor)
        }

    return run
