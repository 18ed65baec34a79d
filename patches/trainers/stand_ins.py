"""What the probes run on. None of it calls an op: kernels have a check of their own, and their calls are counted."""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from accel._internal import Draws, stock_code

VOCAB = 16
SPREAD = 6  # of the logits: as wide as a trained model's, so that a cap or a clamp shows


class Bigrams:
    """A language model whose logits depend on a token and its position. It keeps the inputs of each call."""

    def __init__(self, draws: Draws) -> None:
        self.table, self.calls = draws.floats(VOCAB, VOCAB), list[dict[str, Any]]()

    def __call__(self, **inputs: Any) -> Any:
        self.calls.append(inputs)
        ids, kept = inputs["input_ids"], inputs.get("logits_to_keep", 0)
        rows = (ids + torch.arange(ids.shape[1], device=ids.device)) % VOCAB
        rows = rows[:, kept] if isinstance(kept, Tensor) else rows[:, -kept:]
        return SimpleNamespace(logits=SPREAD * self.table.to(ids.device)[rows])


def plain_losses(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """What `token_losses` gives for these logits."""
    logprobs = (logits / temperature).log_softmax(-1)
    columns = [-logprobs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]]
    columns += [-(logprobs.exp() * logprobs).sum(-1)] if entropy else []
    return torch.stack(columns, -1).masked_fill(targets[..., None] == -100, 0)


def plain_scores(
    model: Callable[..., Any],
    inputs: dict[str, Any],
    targets: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    mean_logits: bool = False,
) -> Any:
    """What `scores` gives, from all the logits."""
    output = model(**inputs)
    losses = plain_losses(output.logits, targets, temperature, entropy)
    return SimpleNamespace(
        logprobs=-losses[..., 0],
        entropy=losses[..., 1] if entropy else None,
        mean_logits=output.logits.detach().mean(-1) if mean_logits else None,
        output=output,
    )


def with_globals(function: FunctionType, **names: object) -> FunctionType:
    """A copy of the stock function, for which those globals have other values. Its module stays as it is."""
    scope = function.__globals__ | names
    copy = FunctionType(stock_code(function), scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
