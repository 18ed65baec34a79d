"""The head's loss. At each depth the layer reads its own output of the depth before, and the tokens one further on."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._guards._gathering import gathered
from accel._loss._factors import Factors, factors_of
from accel._loss._head import summed_loss
from accel._loss._logprobs import Reader
from accel._models._mtp_head import head_input
from accel._mtp._tokens import IGNORED, Tokens
from accel._support._runtime import send


def head_loss(model: Any, head: Any, tokens: Tokens, depths: int) -> Tensor:
    """Summed over the labels, and averaged over the depths."""
    device = head.norm.weight.device
    numbers = tokens.starts.cumsum(0) - 1
    bounds = pad(torch.bincount(numbers).cumsum(0), (1, 0))
    places = torch.arange(len(numbers), device="cpu")
    counter, following = send(torch.stack([places - bounds[numbers], bounds[numbers + 1] - places - 1]), device)
    packed = {"seq_idx": send(numbers[None].int(), device), "cu_seq_lens_q": send(bounds.int(), device)}

    # A sample's last tokens get the next one's first. They have no label, and no earlier token attends to them.
    hidden, embeds = tokens.hidden, model.get_input_embeddings()(tokens.ids)
    outputs, targets = [], []
    for depth in range(1, depths + 1):
        positions = torch.cat([counter[None], tokens.positions.to(device).roll(-depth, 0).T])[:, None]
        inputs = head_input(head, embeds.roll(-depth, 0), hidden)[None]
        hidden = head(inputs_embeds=inputs, position_ids=positions, use_cache=False, **packed).last_hidden_state[0]
        outputs.append(hidden)
        targets.append(tokens.targets.to(device).roll(-depth).masked_fill(following <= depth, IGNORED))
    return _cross_entropy(model.lm_head, torch.stack(outputs), torch.stack(targets).long()) / depths


def _cross_entropy(lm_head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    factors = factors_of(gathered(lm_head), hidden)
    if isinstance(factors, Factors):
        return summed_loss(factors, targets)[0]
    reader = Reader(lm_head, targets, 1.0, False)  # which reaches a sharded weight from inside the module's call
    with reader.in_place():
        return reader.received(lm_head(hidden)).sum()
