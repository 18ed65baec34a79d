"""A gated delta net in a step of `generate`: two ops in place of all between its projections and its norm.

They give what stock's steps of one token give, also for several tokens, and keep the states after each. This can go
once transformers does that in a few launches on every device, from a state that each row chooses.
"""

import sys
from functools import partial
from textwrap import dedent
from typing import Any

from torch import Tensor

from accel._internal import (
    FAMILIES,
    Entries,
    SkippedCode,
    assign,
    author_of,
    contains,
    current,
    has_forward_of,
    why_not_plain_float,
)
from accel.ops._delta_step import conv_step, delta_rule_step
from accel.ops._delta_step.layout import are_dense_windows
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.layers.mlp import stock_silus
from accel.patches.transformers.modeling import Modeling, for_family
from accel.plugin import Patch, Refusal, note_refusal, recognise, rewrite, why_not_tolerated

_UPDATE = "causal_conv1d_update(QKV, WINDOW, self.conv1d.weight.squeeze(1), self.conv1d.bias, self.activation)"
_CONVOLUTIONS = [
    "QKV = causal_conv1d_forward(self.conv1d, QKV, CACHE, self.layer_idx, activation=self.activation, **kwargs)",
    f"if __:\n    QKV = {_UPDATE}\nelse: ...",
    f"if __:\n    WINDOW = CACHE.layers[self.layer_idx].conv_states[0]\n    QKV = {_UPDATE}\nelse: ...",
    f"if __:\n    QKV = self.{_UPDATE}\nelse: ...",
]
_HEADS_AND_GATES = """
    QKV = QKV.transpose(1, 2)
    Q, K, V = torch.split(QKV, [self.key_dim, self.key_dim, self.value_dim], dim=-1)
    Q = Q.reshape(ROWS, LENGTH, -1, self.head_k_dim)
    K = K.reshape(ROWS, LENGTH, -1, self.head_k_dim)
    V = V.reshape(ROWS, LENGTH, -1, self.head_v_dim)
    BETA = B.sigmoid()
    G = -self.A_log.float().exp() * F.softplus(A.float() + self.dt_bias)
"""
_REPEAT = """
    if self.num_v_heads // self.num_k_heads > 1:
        Q = Q.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
        K = K.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
"""
_FETCH = "STATE = CACHE.layers[self.layer_idx].recurrent_states[0] if __ else None"
_ARGUMENTS = "Q, K, V, g=G, beta=BETA, initial_state=STATE, output_final_state=__, use_qk_l2norm_in_kernel=True"
_RECURRENCES = [
    f"if __:\n    OUT, NEW = torch_recurrent_gated_delta_rule({_ARGUMENTS}, cu_seqlens=__, **kwargs)\nelse: ...",
    f"if __:\n    OUT, NEW = self.recurrent_gated_delta_rule({_ARGUMENTS})\nelse: ...",
    f"if __: ...\nelse:\n    OUT, NEW = self.recurrent_gated_delta_rule({_ARGUMENTS})",
]
_STORE = "if CACHE is not None:\n    CACHE.update_recurrent_state(NEW, self.layer_idx)"
# Each part of the statements with its forms, in one release or another. Some releases lack a part.
_PARTS = [_CONVOLUTIONS, [_HEADS_AND_GATES], [_REPEAT, ""], [_FETCH, ""], _RECURRENCES, [_STORE]]
_CALLEES = ("causal_conv1d_forward", "causal_conv1d_update", "recurrent_gated_delta_rule", "l2norm")
_HELD = ("causal_conv1d_update", "recurrent_gated_delta_rule")  # by each instance, until 5.15
_CACHE_METHODS = ("update_recurrent_state", "get_conv_state", "get_recurrent_state", "increase_count")


class _Guard:
    """For one family's delta nets. Stock's step reads the weight of `conv1d` too, so no hook there is missed."""

    def __init__(self, model: Modeling) -> None:
        self.module, self.kind = model.module, model.kind("delta_net")
        # Where a release has both names, the shorter is for another package's kernel.
        callees = [f"torch_{name}" if hasattr(model.module, f"torch_{name}") else name for name in _CALLEES]
        callees = [name for name in callees if hasattr(model.module, name)]
        for name in callees:
            recognise(model.module, name, FINGERPRINTS["delta net's step"])
        activations, caches = sys.modules["transformers.activations"], sys.modules["transformers.cache_utils"]
        names = [(self.kind, "forward"), *((model.module, name) for name in callees)]
        names += [(Entries(activations.ACT2FN), "silu"), (stock_silus()[0].kind, "forward")]
        kinds = caches.DynamicCache, caches.LinearAttentionLayer
        names += [(kind, name) for kind in kinds for name in _CACHE_METHODS if hasattr(kind, name)]
        self.code = SkippedCode("transformers", *names)

    def why_not(self, net: Any, cache: Any) -> Refusal | None:
        if refusal := self.code.why_not_stock() or self._why_not_its_functions(net):
            return refusal
        for each in (cache, *cache.layers[net.layer_idx : net.layer_idx + 1]):
            if not vars(each).keys().isdisjoint(_CACHE_METHODS):
                return Refusal("replaced", "a method of the cache", "has been replaced")
        if net.activation != "silu" or net.conv1d.bias is not None:
            return Refusal(
                "unsupported",
                "the convolution of a linear attention layer",
                "has a bias, or an activation other than SiLU",
            )
        weights = net.conv1d.weight, net.A_log, net.dt_bias
        return next(
            filter(None, (why_not_plain_float("a weight of a linear attention layer", t) for t in weights)), None
        )

    def _why_not_its_functions(self, net: Any) -> Refusal | None:
        for name in _HELD:
            function = vars(net).get(name)
            is_stock = function is None or function is getattr(self.module, f"torch_{name}", None)
            if not (is_stock or author_of(function).startswith(("fla.", "causal_conv1d."))):
                return Refusal("replaced", name, f"has been replaced by code from {author_of(function)}")
        return None


_guards: dict[str, _Guard] = {}  # by the module of each family whose delta net is patched


def why_not_all_served(model: Any, cache: Any) -> Refusal | None:
    """Whether a text model has a delta net that could not take a step on slots of states."""
    for index, layer in enumerate(model.layers):
        if (net := layer._modules.get("linear_attn")) is None:
            continue
        guard = next((each for each in _guards.values() if has_forward_of(type(net), each.kind)), None)
        if guard is None:
            return Refusal("replaced", type(net).__name__, "does not run the forward that accel has patched")
        if net.layer_idx != index:
            return Refusal(
                "unsupported", "the layers", "have layer_idx values that do not match their order in the model"
            )
        # A hook could call it again, or look for its states in the cache.
        if refusal := why_not_tolerated(net, "replay") or guard.why_not(net, cache):
            return refusal
    return None


def _states(guard: _Guard, net: Any, cache: Any, qkv: Tensor) -> tuple[Any, ...] | None:
    """The slots of the convolution and of the recurrence, and where each row starts. None where stock runs."""
    step = current(Step)
    if step is None or cache is not step.cache.source:
        return None
    refusal = guard.why_not(net, cache)
    if step.cache.slots:
        return step.take_slots(net, refusal)
    layer = cache.layers[net.layer_idx]
    # Under the op's name, since the step still runs in place, and may be replayed.
    if note_refusal("delta_rule_step", refusal) or qkv.shape[2] != 1 or not _is_decoding(layer):
        return None
    windows, states = _first(layer.conv_states), _first(layer.recurrent_states)
    if note_refusal("delta_rule_step", _why_not_in_place(net, windows, states)):
        return None
    if hasattr(layer, "increase_count"):
        layer.increase_count(0)
    return windows.unsqueeze(1), states.unsqueeze(1), None


def _is_decoding(layer: Any) -> bool:
    """A hook may have reset the cache's layer since the step began."""
    return _first(layer.has_previous_state) and not getattr(layer, "record_past", False)


def _first(value: Any) -> Any:
    """From 5.14, a layer of the cache numbers its states."""
    return value[0] if isinstance(value, dict) else value


def _why_not_in_place(net: Any, windows: Tensor, states: Tensor) -> Refusal | None:
    if are_dense_windows(windows) and states.is_contiguous() and windows.shape[2] == net.conv_kernel_size:
        return None
    return Refusal(
        "unsupported",
        "the states of a linear attention layer",
        "do not have the memory layout that the prefill gives them",
    )


def _advance(net: Any, qkv: Tensor, a: Tensor, b: Tensor, windows: Tensor, states: Tensor, last: Any) -> Tensor:
    mixed = conv_step(qkv.transpose(1, 2), net.conv1d.weight.squeeze(1), windows, last)
    q, k, v = mixed.split_with_sizes([net.key_dim, net.key_dim, net.value_dim], 2)
    by_head = *mixed.shape[:2], -1
    q, k, v = q.view(*by_head, net.head_k_dim), k.view(*by_head, net.head_k_dim), v.view(*by_head, net.head_v_dim)
    return delta_rule_step(q, k, v, a, b, net.A_log, net.dt_bias, states, last)


def _take_the_steps(model: Modeling) -> None:
    model.require_the_common_cache()
    path = model.forward("delta_net")
    forms = [
        next((form for form in part if not form or contains(model.module, path, form)), part[0]) for part in _PARTS
    ]
    guard = _Guard(model)
    # No `splice`, which could not enclose what the patch for packed samples adds. That is idle in a step.
    rewrite(
        model.module,
        path,
        pattern="\n".join(map(dedent, forms)),
        template="if _states := states(self, CACHE, QKV): OUT = advance(self, QKV, A, B, *_states)\nelse: ...",
        helpers={"states": partial(_states, guard), "advance": _advance},
    )
    assign(_guards, model.family.module, guard)


PATCHES = [
    Patch("generate", family.module, for_family(family, _take_the_steps), ops=("conv_step", "delta_rule_step"))
    for family in FAMILIES
    if family.recurrent and "generate" in family.patches
]
