"""TRL's fused head, through which SFT, DPO, GRPO, KTO and RLOO take their log-probs.

With Triton it scores only the labelled rows, in kernels of its own, and is left alone. Elsewhere it scores every row.
That patch can go once it picks the rows on all devices.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    Factors,
    assign,
    is_autocasting,
    note_run,
    package_of,
    registry,
    replaced_by,
    require_known,
    token_losses,
    why_not_plain_float,
)
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.calls import labelled
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, recognise, rewrite

_MODULE = "trl.trainer.utils"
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
    if not hasattr(module, "add_fused_lm_head"):
        raise Unavailable(Refusal("absent", "this TRL", "has no fused head"))
    recognise(module, "add_fused_lm_head", FINGERPRINTS["TRL add_fused_lm_head"])
    for name in ("_use_triton", "_ChunkedLogProbFunction"):
        if package_of(getattr(module, name)) != "trl":
            raise Unavailable(replaced_by(name, getattr(module, name)))
    require_known(module._ChunkedLogProbFunction.forward, FINGERPRINTS["TRL ChunkedLogProbFunction.forward"])
    head = _Head(module._use_triton, module._ChunkedLogProbFunction)
    assign(vars(module), "_use_triton", head.picks_rows)
    assign(vars(module), "_ChunkedLogProbFunction", head)


class _Head:
    def __init__(self, use_triton: Callable[[torch.device], bool], stock: Any) -> None:
        self.use_triton, self.stock, self.methods = use_triton, stock, (stock.forward, stock.backward)
        # Devices without a backend, such as Neuron, compile anew for each number of rows.
        self.device_types = {backend.device_type for backend in registry().backends}

    def picks_rows(self, device: torch.device) -> bool:
        return bool(self.use_triton(device)) or (device.type in self.device_types and not is_dynamo_compiling())

    def apply(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.stock.apply(*args)
        hidden, weight, bias, labels, temperature, _, softcap, scale, outputs, support_ids, score_ids = args[:11]
        options = {
            "a bias": bias is not None,
            "a soft cap": softcap is not None,
            "a scale": scale != 1,
            "support_ids": support_ids is not None,
            "score_ids": score_ids is not None,
            "a narrower unpadded_vocab_size": len(args) > 11 and args[11] not in (None, len(weight)),  # since TRL 1.21
        }
        if note_refusal("fused_loss", self._why_not(hidden, weight, options), hidden.device):
            return self.stock.apply(*args)
        note_run("fused_loss", _MODULE)
        return _per_token(Factors(hidden, weight), labels, float(temperature), outputs)

    def _why_not(self, hidden: Tensor, weight: Tensor, options: dict[str, bool]) -> Refusal | None:
        if self.use_triton(hidden.device):
            return Refusal("no gain", "TRL's own kernels", "score only the labelled rows on this device")
        if hidden.device.type not in self.device_types:
            return Refusal("absent", "no backend", "serves this device, so TRL scores every row")
        if (self.stock.forward, self.stock.backward) != self.methods:
            return Refusal("replaced", "TRL's ChunkedLogProbFunction", "has been changed")
        for option, is_given in options.items():
            if is_given:
                return Refusal("unsupported", "the head", f"has {option}, so TRL's code scores the labelled rows")
        return _why_not_multiplied(hidden, weight)


def _why_not_multiplied(hidden: Tensor, weight: Tensor) -> Refusal | None:
    """TRL casts the weight a tile at a time, and its backward gathers one of ZeRO-3's again."""
    if hasattr(weight, "ds_id"):
        return Refusal("sharded", "the head's weight", "is sharded by ZeRO-3")
    for subject, tensor in [("the head's input", hidden), ("the head's weight", weight)]:
        if refusal := why_not_plain_float(subject, tensor):
            return refusal
    if hidden.dtype != weight.dtype and not is_autocasting(hidden):
        return Refusal("dtype", "the head's weight", "has another dtype than its input, outside autocast")
    return None


def _per_token(factors: Factors, labels: Tensor, temperature: float, outputs: tuple[str, ...]) -> list[Tensor | None]:
    """What TRL's function returns: the log-probs, the entropy, the statistics, and the log-probs of `score_ids`."""
    parts: dict[str, list[Tensor]] = {name: [] for name in _STATISTICS if name in outputs}

    def observe(logits: Tensor, labels: Tensor) -> None:
        for some_logits, some_labels in zip(logits.split(_ROWS_IN_FP32), labels.split(_ROWS_IN_FP32), strict=True):
            tempered = some_logits.float() if temperature == 1 else some_logits.float() / temperature
            for name, found in parts.items():
                found.append(_STATISTICS[name](tempered, some_labels))

    entropy = "entropy" in outputs
    losses = token_losses(factors, labels, temperature, entropy, observe if parts else None)
    statistics = [torch.cat(parts[name]) if name in parts else None for name in _STATISTICS]
    return [-losses[:, 0], losses[:, 1] if entropy else None, *statistics, None]


def _enter_the_labels(module: ModuleType) -> None:
    """The fused forward keeps the labels from the model. This reaches the trainers that are made from now on."""
    if hasattr(module, "add_fused_lm_head"):  # an older TRL calls the model's own forward
        rewrite(
            module,
            "add_fused_lm_head",
            pattern="backbone_outputs = getattr(self, backbone_attr)(*args, **kwargs)",
            fingerprint=FINGERPRINTS["TRL add_fused_lm_head"],
            template="with labelled(labels, shift_labels): ...",
            helpers={"labelled": labelled},
        )


PATCHES = [Patch("fused_loss", _MODULE, _fuse, ops=("cross_entropy",)), Patch("compact", _MODULE, _enter_the_labels)]
