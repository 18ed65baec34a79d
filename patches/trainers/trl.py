"""TRL's fused head, through which SFT, DPO, GRPO, KTO and RLOO take their log-probs.

With Triton it scores only the labelled rows, in kernels of its own, and is left alone. Elsewhere it scores every row.
That patch can go once it picks the rows on all devices.
"""

import ast
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    Draws,
    Factors,
    Probe,
    Results,
    assign,
    can_read,
    is_autocasting,
    locate,
    note_run,
    package_of,
    registry,
    replaced_by,
    require_confined,
    token_losses,
    why_not_plain_float,
)
from accel.patches.trainers import trl_forward
from accel.patches.trainers.releases import TRL
from accel.patches.trainers.stand_ins import SPREAD, VOCAB, plain_losses
from accel.patches.transformers.calls import labelled
from accel.patches.transformers.compact.text import compacted_call
from accel.plugin import Patch, Refusal, Unavailable, is_checking, note_refusal, rewrite, splice, trust

_MODULE, _ADD_HEAD = "trl.trainer.utils", "add_fused_lm_head"
_CALL_OF_THE_BACKBONE = "OUTPUTS = getattr(self, BACKBONE)(*args, **kwargs)"
_GLOBALS = "_use_triton", "_ChunkedLogProbFunction"
# The arguments of TRL's function that accel reads, or that change no result. Any other must have its default.
_READ = {"hidden", "weight", "targets", "temperature", "outputs"}
_IGNORED = {"ctx", "chunk_size"}
_CPU = torch.device("cpu")
# TRL's outputs that have no gradient, in its order. Each takes tempered fp32 logits, and their labels.
_STATISTICS = {
    "log_sum_sq_probs": lambda logits, labels: (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1),
    "mean_logits": lambda logits, labels: logits.mean(-1),
    "is_top1": lambda logits, labels: logits.argmax(-1) == labels,
}
_ROWS_IN_FP32 = 128  # at a time, for the statistics


def _fuse(module: ModuleType) -> None:
    """Takes the place of two globals that only TRL's fused forward reads.

    That forward is a closure made for each model, so a splice would miss the trainers that exist already.
    """
    if not hasattr(module, _ADD_HEAD):
        raise Unavailable(Refusal("absent", "this release of TRL", "has no fused LM head for accel to patch"))
    for name in _GLOBALS:
        if package_of(getattr(module, name)) != "trl":
            raise Unavailable(replaced_by(name, getattr(module, name)))
    add_head = require_confined(module, _ADD_HEAD, "_ChunkedLogProbFunction", "_ChunkedLogProbFunction.apply")
    _require_sole_reader(module)
    head = _Head(add_head, module._use_triton, module._ChunkedLogProbFunction)
    assign(vars(module), "_use_triton", head.picks_rows)
    assign(vars(module), "_ChunkedLogProbFunction", head)


def _require_sole_reader(module: ModuleType) -> None:
    """Other code would take the first of the globals to mean that Triton can run."""
    for statement in ast.parse(inspect.getsource(module)).body:
        reads = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id in _GLOBALS]
        if reads and getattr(statement, "name", None) != _ADD_HEAD:
            raise Unavailable(Refusal("replaced", reads[0], f"is used outside {_ADD_HEAD}"))


class _Head:
    def __init__(self, add_head: FunctionType, use_triton: Callable[[torch.device], bool], stock: Any) -> None:
        self.use_triton, self.stock, self.methods = use_triton, stock, (stock.forward, stock.backward)
        self.signature = inspect.signature(stock.forward)
        if missing := _READ - self.signature.parameters.keys():
            raise Unavailable(Refusal("replaced", stock.__name__, f"has no argument {min(missing)}"))
        # Devices without a backend, such as Neuron, compile anew for each number of rows.
        self.device_types = {backend.device_type for backend in registry().backends}
        self.picking = Probe(_ADD_HEAD, lambda draws: trl_forward.with_and_without_picking(draws, add_head, stock))
        self.scoring = Probe(stock.__name__, self._both)
        self.result_count = 0  # which the probe finds

    def picks_rows(self, device: torch.device) -> bool:
        if self.use_triton(device):
            return True
        if device.type not in self.device_types or is_dynamo_compiling() or is_checking():
            return False
        return not note_refusal("fused_loss", self.picking.why_not(_CPU, ()))

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_checking():
            return self.stock.apply(*args, **kwargs)
        bound = self.signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        hidden, variant = given["hidden"], (given["temperature"] == 1, *given["outputs"])
        refusal = self._why_not(given) or self.scoring.why_not(hidden.device, variant, given)
        if note_refusal("fused_loss", refusal, hidden.device):
            return self.stock.apply(*args, **kwargs)
        note_run("fused_loss", _MODULE)
        return _per_token(given, self.result_count, token_losses)

    def _both(self, draws: Draws, given: dict[str, Any]) -> tuple[Results, Results]:
        hidden, weight = draws.floats(2 * VOCAB, 4), SPREAD / 2 * draws.floats(VOCAB, 4)
        targets = draws.integers(VOCAB, len(hidden))
        targets[0] = (weight @ hidden[0]).argmax()
        small = given | {"hidden": hidden, "weight": trl_forward.as_gathered(weight), "targets": targets}
        if small.get("vocab_size"):
            small["vocab_size"] = VOCAB
        theirs = self.stock.apply(*list(small.values())[1:])
        self.result_count = len(theirs)
        sides = _per_token(small, len(theirs), _plain_token_losses), theirs
        ours, stock = ({f"result {number}": value for number, value in enumerate(side)} for side in sides)
        return ours, stock

    def _why_not(self, given: dict[str, Any]) -> Refusal | None:
        hidden, weight = given["hidden"], given["weight"]
        if self.use_triton(hidden.device):
            return Refusal("no gain", "TRL's own kernels", "already score only the labelled tokens on this device")
        if hidden.device.type not in self.device_types:
            return Refusal("absent", "no backend", "supports this device, so TRL scores every token")
        if (self.stock.forward, self.stock.backward) != self.methods:
            return Refusal("replaced", "TRL's ChunkedLogProbFunction", "has been changed")
        for name, value in given.items():
            default = self.signature.parameters[name].default
            if name in _READ | _IGNORED or (name == "vocab_size" and value == len(weight)):
                continue
            if isinstance(value, Tensor) or value != (None if default is inspect.Parameter.empty else default):
                return Refusal(
                    "unsupported",
                    "the LM head",
                    f"is called with {name}, which accel does not support, so TRL's own code scores the labelled "
                    "tokens",
                )
        return _why_not_multiplied(hidden, weight)


def _why_not_multiplied(hidden: Tensor, weight: Tensor) -> Refusal | None:
    """TRL casts the weight a tile at a time."""
    for subject, tensor in [("the LM head's input", hidden), ("the LM head's weight", weight)]:
        if refusal := why_not_plain_float(subject, tensor):
            return refusal
    if hidden.dtype != weight.dtype and not is_autocasting(hidden):
        return Refusal("dtype", "the LM head's weight", "has a different dtype from its input, and autocast is off")
    return None


def _per_token(given: dict[str, Any], count: int, token_losses: Callable[..., Tensor]) -> list[Tensor | None]:
    """What TRL's function returns: the log-probs, the entropy, the statistics, and None for what is not asked for."""
    temperature, outputs = float(given["temperature"]), given["outputs"]
    parts: dict[str, list[Tensor]] = {name: [] for name in _STATISTICS if name in outputs}

    def observe(logits: Tensor, labels: Tensor) -> None:
        for some_logits, some_labels in zip(logits.split(_ROWS_IN_FP32), labels.split(_ROWS_IN_FP32), strict=True):
            tempered = some_logits.float() if temperature == 1 else some_logits.float() / temperature
            for name, found in parts.items():
                found.append(_STATISTICS[name](tempered, some_labels))

    entropy = "entropy" in outputs
    # An alias keeps its values for the backward, when ZeRO-3 has emptied the parameter.
    factors = Factors(given["hidden"], given["weight"][...])
    losses = token_losses(factors, given["targets"], temperature, entropy, observe if parts else None)
    results = [-losses[:, 0], losses[:, 1] if entropy else None]
    results += [torch.cat(parts[name]) if name in parts else None for name in _STATISTICS]
    return results + [None] * (count - len(results))


def _plain_token_losses(factors: Factors, labels: Tensor, temperature: float, entropy: bool, observe: Any) -> Tensor:
    logits = factors.hidden @ factors.weight.T
    if observe:
        observe(logits.detach(), labels)
    return plain_losses(logits, labels, temperature, entropy)


def _enter_the_labels(module: ModuleType) -> None:
    """The fused forward keeps the labels from the model. This reaches the trainers that are made from now on."""
    if not hasattr(module, _ADD_HEAD):  # an older TRL calls the model's own forward
        raise Unavailable(Refusal("absent", "this release of TRL", "has no fused LM head for accel to patch"))
    add_head = locate(module, _ADD_HEAD)
    probe = Probe(_ADD_HEAD, lambda draws: trl_forward.with_and_without_labels(draws, add_head))
    rewrite(
        module,
        _ADD_HEAD,
        pattern=_CALL_OF_THE_BACKBONE,
        template="with labelled(labels, shift_labels): ...",
        helpers={"labelled": partial(_labelled, probe)},
    )
    splice(  # without a vision encoder, the backbone is the text model, around which nothing else compacts
        module,
        _ADD_HEAD,
        pattern=_CALL_OF_THE_BACKBONE,
        guard="_call := compacted(self, BACKBONE, args, kwargs)",
        fused="OUTPUTS = _call.run()",
        helpers={"compacted": _compacted},
    )


def _compacted(model: Any, backbone: str, args: tuple[Any, ...], inputs: dict[str, Any]) -> object:
    return None if args else compacted_call(getattr(model, backbone), **inputs)


def _labelled(probe: Probe, labels: Any, shift_labels: Any) -> AbstractContextManager[None]:
    given = labels if shift_labels is None else shift_labels
    if not can_read(given):
        return nullcontext()
    if not is_checking() and note_refusal("compact", probe.why_not(_CPU, ())):
        shift_labels = torch.zeros_like(given)  # any position may be read
    return labelled(given, shift_labels)


def _beneath_the_fused_forward(method: Any) -> object:
    """Unless it is asked for the fused head, which `generate` does not do, it only calls this."""
    cells = dict(zip(method.__code__.co_freevars, method.__closure__, strict=True))
    return cells["original_forward"].cell_contents if "original_forward" in cells else None


trust(f"{_MODULE}:_fused_forward", under=["repeat"], unwrap=_beneath_the_fused_forward)
PATCHES = [
    Patch(
        "fused_loss",
        _MODULE,
        _fuse,
        ops=("cross_entropy",),
        tested_with=TRL,
        without="the LM head also scores prompts and padding on NPUs and CPUs",
    ),
    Patch(
        "compact",
        _MODULE,
        _enter_the_labels,
        tested_with=TRL,
        without="compact cannot check before the forward pass whether a label is predicted from padding",
    ),
]
