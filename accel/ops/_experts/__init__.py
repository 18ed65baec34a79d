"""An MoE block after the router's top-k. The experts suite times these ops, within the whole block."""

import torch
from torch import _VF, Tensor
from torch._C._nn import linear, silu

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op
from accel.ops._experts import samples


def experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    """For each token, the SwiGLU MLPs of the experts in its `topk_ids`, summed with its `topk_weights`.

    x is [tokens, hidden], topk_weights and topk_ids [tokens, k], gate_up [experts, 2 * width, hidden] with the gate
    first, and down [experts, hidden, width]. It computes in the weights' dtype, whatever autocast says.
    """
    result: Tensor = dispatch(EXPERTS, x, topk_weights, gate_up, down, topk_ids)
    return result


def routing_weights(top_probs: Tensor, like: Tensor) -> Tensor:
    """Each token's top-k probabilities, divided by their sum, in the dtype of `like`. For inference."""
    result: Tensor = dispatch(ROUTING_WEIGHTS, top_probs, like)
    return result


def _routing_weights(top_probs: Tensor, like: Tensor) -> Tensor:
    return (top_probs / top_probs.sum(-1, keepdim=True)).to(like.dtype)


def _reference(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> Tensor:
    order = topk_ids.flatten().cpu().argsort(stable=True)
    counts = topk_ids.flatten().cpu().bincount(minlength=len(down)).tolist()
    groups = x.index_select(0, (order // topk_ids.shape[1]).to(x.device)).split(counts)
    results = []
    with torch.autocast(x.device.type, enabled=False):
        for rows, first, second in zip(groups, gate_up, down, strict=True):
            gate, up = linear(rows, first).chunk(2, 1)
            results.append(linear(silu(gate) * up, second))
        by_token = _VF.cat(results).index_select(0, order.argsort().to(x.device)).unflatten(0, topk_ids.shape)
        return _VF.sum(by_token * topk_weights.unsqueeze(2), 1).to(x.dtype)


def _validate(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> None:
    if x.dim() != 2 or topk_ids.dim() != 2 or not (topk_weights.shape == topk_ids.shape and len(topk_ids) == len(x)):
        topk = f"topk_weights is {list(topk_weights.shape)}, topk_ids {list(topk_ids.shape)}"
        raise ValueError(f"experts: the shapes do not fit together: x is {list(x.shape)}, {topk}")
    if down.dim() != 3 or down.shape[1] != x.shape[1] or gate_up.shape != (len(down), 2 * down.shape[2], x.shape[1]):
        weights = f"gate_up is {list(gate_up.shape)}, down is {list(down.shape)}"
        raise ValueError(f"experts: the shapes do not fit together: x is {list(x.shape)}, {weights}")
    if not x.dtype == gate_up.dtype == down.dtype or topk_ids.dtype != torch.int64:
        raise TypeError("experts: x and the weights must have the same dtype, and topk_ids must be int64")


EXPERTS = register_op(
    Op(
        name="experts",
        reference=_reference,
        validate=_validate,
        differentiable=("x", "topk_weights", "gate_up", "down"),
        indices=("topk_ids",),
        optional=True,
        traits=samples.traits,
        probe=samples.probe,
        samples=samples.usual,
        bad_inputs=samples.bad,
    )
)

ROUTING_WEIGHTS = register_op(
    Op(
        name="routing_weights",
        reference=_routing_weights,
        differentiable=(),
        optional=True,
        probe=samples.routing_probe,
        samples=samples.routing_usual,
    )
)
