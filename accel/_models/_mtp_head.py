"""Qwen3.5's head for multi-token prediction, as a module whose weights have the names of the released checkpoints.

It is a text model of one layer, so all that accel does for those applies. In place of embeddings it has `fc` and two
norms, which make its input.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from accel._models._mtp_checkpoint import PREFIX, Tensors, declared_layers, kept_tensors, mtp_family, unquantised
from accel._report._refusal import Refusal
from accel._support._log import Unavailable

_ONE_PLAIN_LAYER = {"num_hidden_layers": 1, "use_cache": False}
_ONE_PLAIN_LAYER |= dict.fromkeys(["output_attentions", "output_hidden_states", "output_router_logits"], False)
_EXPERTS = "layers.0.mlp.experts."


def head_input(head: Any, embeds: Tensor, hidden: Tensor, call: Callable[..., Tensor] = nn.Module.__call__) -> Tensor:
    """From the hidden state of a token and the embedding of the next. The output then predicts the one after that."""
    device = head.norm.weight.device
    normed = head.pre_fc_norm_embedding(embeds.to(device)), head.pre_fc_norm_hidden(hidden.to(device))
    return call(head.fc, torch.cat(normed, -1))


def place_of(model: Any) -> tuple[torch.device, torch.dtype]:
    """Where a head belongs. The final norm is never quantised."""
    weight = model.get_decoder().norm.weight
    return weight.device, weight.dtype


def blank_head(model: Any) -> Any:
    """With its weights on the meta device."""
    family = mtp_family(model)
    assert family
    module, config = sys.modules[family.module], copy.deepcopy(model.get_decoder().config)
    config.update(_ONE_PLAIN_LAYER | {"layer_types": ["full_attention"]})
    if config._attn_implementation == "eager":  # which would pay for a whole packed row squared
        config._attn_implementation = "sdpa"
    with torch.device("meta"):
        head = getattr(module, family.name("text_model", module))(config)
        head.embed_tokens = None
        head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = copy.deepcopy(head.norm), copy.deepcopy(head.norm)
    return head


def loaded_head(model: Any) -> Any:
    """The one in the model's checkpoint. Raises `Unavailable`."""
    weights = {name.removeprefix(PREFIX): tensor for name, tensor in unquantised(kept_tensors(model)).items()}
    if (declared_layers(model) or 1) > 1:
        raise Unavailable(Refusal("unsupported", "the MTP head", "has more than one layer"))
    head, weights = blank_head(model), _with_stacked_experts(weights)
    expected = {name: weight.shape for name, weight in head.state_dict().items()}
    found = {name: weight.shape for name, weight in weights.items() if weight.element_size() > 1}
    if misfits := [name for name in expected | weights if expected.get(name, "absent") != found.get(name)]:
        raise Unavailable(Refusal("unsupported", PREFIX + misfits[0], "is missing, quantised, or of the wrong shape"))
    return _filled(head, weights, model)


def new_head(model: Any) -> Any:
    """With random weights, which are the same on every rank."""
    head, draws = blank_head(model), torch.Generator().manual_seed(0)
    weights = {name: torch.zeros(weight.shape, device="cpu") for name, weight in head.state_dict().items()}
    for weight in weights.values():
        if weight.dim() > 1:  # the norms scale by 1 + weight
            weight.normal_(std=head.config.initializer_range, generator=draws)
    return _filled(head, weights, model)


def _with_stacked_experts(weights: Tensors) -> Tensors:
    """Qwen3.5's checkpoints have three tensors for each of the head's experts, and Qwen3.6's have two stacks."""
    weights, parts = dict(weights), list[list[Tensor]]()
    while True:
        names = [f"{_EXPERTS}{len(parts)}.{name}_proj.weight" for name in ("gate", "up", "down")]
        if not all(name in weights for name in names):
            break
        parts.append([weights.pop(name) for name in names])
    if parts:
        gate, up, down = (torch.stack(each) for each in zip(*parts, strict=True))
        weights |= {f"{_EXPERTS}gate_up_proj": torch.cat([gate, up], 1), f"{_EXPERTS}down_proj": down}
    return weights


def _filled(head: Any, weights: Tensors, model: Any) -> Any:
    device, dtype = place_of(model)
    head.load_state_dict({name: t.to(device, dtype, copy=True) for name, t in weights.items()}, assign=True)
    head.rotary_emb = type(head.rotary_emb)(head.config).to(device)
    return head
