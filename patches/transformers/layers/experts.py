"""The experts of an MoE block. The router's logits and top-k stay stock, and with them the balancing loss.

From 5.0, transformers has a registry of implementations, and this takes the place of the default one. It can go once
that default fuses its gathers and runs on an NPU's grouped matmul.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from accel._internal import (
    Entries,
    SkippedCode,
    assign,
    autocast,
    contains,
    current,
    entered,
    gathered,
    has_kernel,
    note_run,
    replaced_by,
    safe_to_save,
    transform,
    why_computed,
    why_not_plain_float,
)
from accel.ops._experts import experts, routing_weights
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.layers.mlp import stock_silus
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import (
    Bypassed,
    Refusal,
    Unavailable,
    is_offered,
    note_refusal,
    recognise,
    reroute,
    splice,
    why_not_bare,
)

_REGISTRY = "transformers.integrations.moe"
_served: dict[type, bool] = {}  # the families share the registry's entry
_UNUSUAL = ("has_bias", "is_transposed", "has_post_expert_norm")
_ALWAYS_DIVIDED = "W /= W.sum(dim=-1, keepdim=True)\nW = W.to(LIKE.dtype)"
_DIVIDED_IF_SET = f"if self.norm_topk_prob: {_ALWAYS_DIVIDED}"


def _has_registry(model: Modeling) -> bool:
    """Raises if no part of the patch is for this family."""
    if not hasattr(model.module, model.name("experts")):
        raise Unavailable(
            Refusal(
                "absent",
                "this release",
                "of transformers has a separate module for each expert, which accel does not fuse",
            )
        )
    return _REGISTRY in sys.modules


def _apply(model: Modeling) -> None:
    if not _has_registry(model):
        _splice_transposed(model)
        return
    # The class's own forward defines what any implementation computes.
    recognise(model.module, model.forward("experts"), FINGERPRINTS["Experts.forward"])
    moe = sys.modules[_REGISTRY]
    recognise(moe, "_default_apply_gate", FINGERPRINTS["_default_apply_gate"])
    table = moe.ALL_EXPERTS_FUNCTIONS
    key = "auto" if "auto" in table else "grouped_mm"
    if key in table._local_mapping and not _is_ours(table[key]):
        raise Unavailable(replaced_by(f"the experts implementation {key!r}", table[key]))
    assign(table._local_mapping, key, _in_place_of(moe, key))
    assign(_served, model.kind("experts"), True)


def _is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _in_place_of(moe: Any, key: str) -> Callable[..., Any]:
    # Ours is a local entry. It hides the global one, which is what `register` replaces.
    registered = type(moe.ALL_EXPERTS_FUNCTIONS)._global_mapping
    skipped = SkippedCode("transformers", (Entries(registered), key), (moe, "_default_apply_gate"))
    gate, silus = moe._default_apply_gate, stock_silus()

    @wraps(registered[key])
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        stock = registered[key]
        # The compiler fuses stock's gathers by itself, and cannot follow the op.
        if is_dynamo_compiling() or options or _served.keys().isdisjoint(type(self).__mro__):
            return stock(self, *args, **options)
        x, topk_ids, topk_weights = args
        if is_offered("experts", x.device) and not note_refusal(
            "experts", skipped.why_not_stock() or _why_unread(self)
        ):
            gate_up, down = self.gate_up_proj, self.down_proj
            refusal = _why_not_layout(self, gate, down) or _why_not_weights(self, silus, x, gate_up, down)
            if not note_refusal("experts", refusal, x.device):
                # Stock saves only the rows that it gathers of the first two.
                inputs = safe_to_save(x).to(down.dtype), safe_to_save(topk_weights), gate_up, down, topk_ids.long()
                if has_kernel("experts", inputs):
                    note_run("experts", "")
                    return experts(*inputs).to(x.dtype)
        return stock(self, *args)

    return forward


@dataclass(frozen=True)
class _Switched:
    """`generate` has switched the experts of these configs from the default implementation to `batched_mm`."""

    configs: list[Any]


def _follow_the_switch(model: Modeling) -> None:
    """From 5.0 to 5.26, `generate` decodes with `batched_mm`, which copies an expert for each token that picks it."""
    generation = sys.modules[GENERATION]
    if not (_has_registry(model) and hasattr(generation.GenerationMixin, "_optimize_model_for_decode")):
        return
    moe = sys.modules[_REGISTRY]
    table = moe.ALL_EXPERTS_FUNCTIONS
    if "batched_mm" in table._local_mapping and not _is_ours(table["batched_mm"]):  # the user's entry is kept
        return
    registered, fused = type(table)._global_mapping, _in_place_of(moe, "batched_mm")

    @wraps(fused)
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        switched = current(_Switched)
        is_the_default = switched and any(config is self.config for config in switched.configs)
        return (fused if is_the_default else registered["batched_mm"])(self, *args, **options)

    assign(table._local_mapping, "batched_mm", forward)
    for loop in ("GenerationMixin._sample", "GenerationMixin._assisted_decoding"):
        reroute(generation, loop, {"self._optimize_model_for_decode(**)": _noting_the_switch}, optional=True)


@contextlib.contextmanager
def _noting_the_switch(switch: Any) -> Iterator[None]:
    config = switch.__self__.config
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    defaults = [each for each in configs if getattr(each, "_experts_implementation", None) == "grouped_mm"]
    with contextlib.nullcontext() if is_dynamo_compiling() else entered(_Switched(defaults)), switch():
        yield


def _fuse_routing_weights(model: Modeling) -> None:
    """One launch for three. The softmax and top-k stay PyTorch's: logits often tie, and its choice is not specified."""
    if not _has_registry(model):  # 4.57 has no class for the router
        return
    path = model.forward("router")
    is_a_setting = contains(model.module, path, _DIVIDED_IF_SET)
    splice(
        model.module,
        path,
        pattern=_DIVIDED_IF_SET if is_a_setting else _ALWAYS_DIVIDED,
        guard=f"divides_on_a_kernel(W, LIKE, {'self.norm_topk_prob' if is_a_setting else True})",
        fused="W = routing_weights_of(W, LIKE)",
        helpers={"divides_on_a_kernel": _divides_on_a_kernel, "routing_weights_of": routing_weights},
        optional=True,
    )


def _divides_on_a_kernel(top_probs: Tensor, like: Tensor, divides: object) -> bool:
    if not divides or is_dynamo_compiling() or top_probs.requires_grad or like.requires_grad:
        return False
    return is_offered("routing_weights", top_probs.device)


def _why_unread(layer: Any) -> Refusal | None:
    kind = beneath_adapters(layer)
    return why_computed(kind, next((each for each in kind.__mro__ if each in _served), kind))


def beneath_adapters(layer: Any) -> type:
    """Its class. PEFT's adapters on experts compute the weights, but a further read changes nothing."""
    kind = type(layer)
    if parametrize.is_parametrized(layer):
        steps = [type(step) for steps in layer.parametrizations.values() for step in steps]
        # Older releases of PEFT do without PyTorch's cache, and add a fixed tensor at each read.
        if parametrize._cache_enabled or all(step.__name__ == "_LoraParameterProxy" for step in steps):
            kind = kind.__bases__[0]
    return kind


def _why_not_layout(layer: Any, gate: object, down: Tensor) -> Refusal | None:
    """The layout comes from the flags that the class declares, never from shapes."""
    flags = vars(layer)
    if flags.get("_is_expert_parallel") or len(down) != layer.config.num_experts:  # tokens may be another rank's
        return Refusal("sharded", "the experts", "are split across ranks by expert parallelism")
    unusual = [f"{name}=True" for name in _UNUSUAL if flags.get(name)]
    unusual += [f"{name}=False" for name in ("has_gate", "is_concatenated") if not flags.get(name, True)]
    if unusual:
        return Refusal("unsupported", "the experts", f"have {unusual[0]}, which accel does not support")
    if getattr(layer._apply_gate, "__func__", None) is not gate:
        return Refusal("replaced", "the experts", "have a custom _apply_gate")
    return None


def _why_not_weights(layer: Any, silus: Sequence[Bypassed], x: Tensor, gate_up: Tensor, down: Tensor) -> Refusal | None:
    for subject, tensor in [("the input", x), ("gate_up_proj", gate_up), ("down_proj", down)]:
        if refusal := why_not_plain_float(subject, tensor):
            return refusal
    if gate_up.dtype != down.dtype:
        return Refusal("dtype", "the experts' weights", "differ in dtype")
    return transform() or why_not_bare(gathered(layer.act_fn), *silus)


def _splice_transposed(model: Modeling) -> None:
    """4.57 stores each matrix as [in, out], and is given the routing weights of all experts."""
    assign(_served, model.kind("experts"), True)
    splice(
        model.module,
        model.forward("experts"),
        fingerprint=FINGERPRINTS["transposed Experts.forward"],
        guard="has_experts_kernel(hidden_states)",
        refuses="why_not_transposed(silus, self, hidden_states)",
        fused="return transposed_experts(self, hidden_states, routing_weights, router_indices)",
        helpers={
            "has_experts_kernel": _has_kernel_for,
            "why_not_transposed": _why_not_transposed,
            "silus": stock_silus(),
            "transposed_experts": _transposed,
        },
    )


def _why_not_transposed(silus: Sequence[Bypassed], layer: Any, x: Tensor) -> Refusal | None:
    return _why_unread(layer) or _why_not_weights(layer, silus, x, layer.gate_up_proj, layer.down_proj)


def _has_kernel_for(x: Tensor) -> bool:
    return not is_dynamo_compiling() and is_offered("experts", x.device)


def _transposed(layer: Any, x: Tensor, routing_weights: Tensor, topk_ids: Tensor) -> Tensor:
    rows, gate_up, down = autocast(safe_to_save(x).reshape(-1, x.shape[-1]), layer.gate_up_proj, layer.down_proj)
    topk_weights = routing_weights.gather(1, topk_ids)
    result = experts(rows, topk_weights, gate_up.mT, down.mT, topk_ids)
    return result.to(x.dtype).view(len(x), -1, x.shape[-1])


PATCHES = [
    *per_family("experts", _apply, _follow_the_switch, _fuse_routing_weights, ops=("experts", "routing_weights"))
]
