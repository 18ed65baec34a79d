"""The experts of an MoE block. The router stays stock, and with it the router logits and the balancing loss.

From 5.0, transformers has a registry of implementations, and this takes the place of the default one. It can go once
that default fuses its gathers and runs on an NPU's grouped matmul.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._dispatch._context import PLAIN_TYPES, transform
from accel._dispatch._route import has_kernel
from accel._dispatch._select import is_offered
from accel._models._families import Family
from accel._registry._op import FLOATS, autocast
from accel._splicing._bare import Bypassed, is_bare
from accel._splicing._skipped import Entries, Skipped, stepped_aside
from accel._splicing._source import home, recognise
from accel._splicing._splice import Splice, splice
from accel._support._log import NothingToPatch, Unavailable
from accel.ops._experts import experts
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.callees import stock_silus
from accel.patches.transformers.splicers import Splicer, Undo

_REGISTRY = "transformers.integrations.moe"
_served: set[type] = set()


def _apply(family: Family, module: ModuleType) -> Undo:
    name = f"{family.text}Experts"
    if _REGISTRY not in sys.modules:
        if not hasattr(module, name):
            raise NothingToPatch("this release has a module for each expert")
        return _splice_transposed(name, module)
    # The class's own forward defines what any implementation computes.
    recognise(module, f"{name}.forward", FINGERPRINTS["Experts.forward"])
    moe, kind = sys.modules[_REGISTRY], getattr(module, name)
    recognise(moe, "_default_apply_gate", FINGERPRINTS["_default_apply_gate"])
    return _Entry(moe, kind)


class _Entry:
    """accel's place in the registry, on behalf of one class. Calling it gives that up."""

    def __init__(self, moe: Any, kind: type) -> None:
        self.table, self.kind = moe.ALL_EXPERTS_FUNCTIONS, kind
        self.key = "auto" if "auto" in self.table else "grouped_mm"
        if not _is_ours(self.table[self.key]):
            if self.key in self.table._local_mapping:
                raise Unavailable(self._taken())
            self.table[self.key] = _in_place_of(moe, self.key)
        _served.add(kind)

    def __call__(self) -> None:
        _served.discard(self.kind)
        if not _served and _is_ours(self.table[self.key]):
            del self.table[self.key]

    def displaced(self) -> str | None:
        return None if _is_ours(self.table[self.key]) else self._taken()

    def _taken(self) -> str:
        return f"the experts implementation {self.key!r} has been replaced by code from {home(self.table[self.key])}"


def _is_ours(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _in_place_of(moe: Any, key: str) -> Callable[..., Any]:
    # Ours is a local entry. It hides the global one, which is what `register` replaces.
    registered = type(moe.ALL_EXPERTS_FUNCTIONS)._global_mapping
    skipped = Skipped("transformers", (Entries(registered), key), (moe, "_default_apply_gate"))
    gate, silus = moe._default_apply_gate, stock_silus()

    @wraps(registered[key])
    def forward(self: Any, *args: Any, **options: Any) -> Any:
        stock = registered[key]
        # The compiler fuses stock's gathers by itself, and cannot follow the op.
        if is_dynamo_compiling() or options or _served.isdisjoint(type(self).__mro__) or skipped.steps_aside("experts"):
            return stock(self, *args, **options)
        x, topk_ids, topk_weights = args
        # Each is read once, since PEFT's adapters on experts compute them.
        gate_up, down = self.gate_up_proj, self.down_proj
        if _is_plain(self, gate, down) and _fits(self, silus, x, gate_up, down):
            inputs = x.to(down.dtype), topk_weights, gate_up, down, topk_ids.long()
            if has_kernel("experts", inputs):
                return experts(*inputs).to(x.dtype)
        return stock(self, *args)

    return forward


def _is_plain(layer: Any, gate: object, down: Tensor) -> bool:
    """The layout comes from the flags that the class declares, never from shapes."""
    flags = vars(layer)
    unusual = any(map(flags.get, ["has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"]))
    usual = flags.get("has_gate", True) and flags.get("is_concatenated", True)
    whole = len(down) == layer.config.num_experts  # if not, some tokens are marked as another rank's
    if usual and whole and not unusual and getattr(layer._apply_gate, "__func__", None) is gate:
        return True
    return stepped_aside(
        "experts", "the experts are shared among ranks, or have biases or a gate of their own", down.device
    )


def _fits(layer: Any, silus: tuple[Bypassed, ...], x: Tensor, gate_up: Tensor, down: Tensor) -> bool:
    if is_dynamo_compiling() or transform() or not is_offered("experts", x.device):
        return False
    if not all(type(t) in PLAIN_TYPES and t.dtype in FLOATS for t in (x, gate_up, down)) or gate_up.dtype != down.dtype:
        return stepped_aside("experts", "the weights are sharded or quantised, or are not fp32, bf16 or fp16", x.device)
    if not is_bare(layer.act_fn, *silus):
        return stepped_aside("experts", "the activation is not SiLU, or is hooked or wrapped", x.device)
    return True


def _splice_transposed(name: str, module: ModuleType) -> Splice:
    """4.57 stores each matrix as [in, out], and is given the routing weights of all experts."""
    return splice(
        module,
        f"{name}.forward",
        fingerprint=FINGERPRINTS["transposed Experts.forward"],
        guard="experts_fit(self, hidden_states)",
        fused="return transposed_experts(self, hidden_states, routing_weights, router_indices)",
        helpers={"experts_fit": partial(_transposed_fits, stock_silus()), "transposed_experts": _transposed},
    )


def _transposed_fits(silus: tuple[Bypassed, ...], layer: Any, x: Tensor) -> bool:
    return _fits(layer, silus, x, layer.gate_up_proj, layer.down_proj)


def _transposed(layer: Any, x: Tensor, routing_weights: Tensor, topk_ids: Tensor) -> Tensor:
    rows, gate_up, down = autocast(x.reshape(-1, x.shape[-1]), layer.gate_up_proj, layer.down_proj)
    topk_weights = routing_weights.gather(1, topk_ids)
    result = experts(rows, topk_weights, gate_up.mT, down.mT, topk_ids)
    return result.to(x.dtype).view(len(x), -1, x.shape[-1])


SPLICERS: list[Splicer] = [_apply]
