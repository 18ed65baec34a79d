"""TRL's fused head, through which SFT, DPO, GRPO, KTO and RLOO take their log-probs.

With Triton it scores only the labelled rows, in kernels of its own, and is left alone. Elsewhere it scores every row.
`fuse` can go once it picks the rows on all devices.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from accel import Patch
from accel._compact._record import scoring
from accel._dispatch._context import PLAIN_TYPES
from accel._loss._factors import Factors
from accel._loss._head import token_losses
from accel._registry._discovery import registry
from accel._registry._op import FLOATS, is_autocasting
from accel._splicing._skipped import stepped_aside
from accel._splicing._source import home, is_upstreams, recognise, require_known
from accel._splicing._splice import rewrite
from accel._support._log import NothingToPatch, Unavailable, has_run
from accel.patches.fingerprints import FINGERPRINTS

_MODULE = "trl.trainer.utils"
_NAMES = "_use_triton", "_ChunkedLogProbFunction"
# TRL's outputs that have no gradient, in its order. Each takes tempered fp32 logits, and their labels.
_STATISTICS = {
    "log_sum_sq_probs": lambda logits, labels: (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1),
    "mean_logits": lambda logits, labels: logits.mean(-1),
    "is_top1": lambda logits, labels: logits.argmax(-1) == labels,
}
_ROWS_IN_FP32 = 128  # at a time, for the statistics


def patches() -> Iterator[Patch]:
    yield Patch("fused_loss", _MODULE, fuse, ops=("cross_entropy",))
    yield Patch("compact", _MODULE, tell_compact)


def fuse(module: ModuleType) -> "_Head":
    if not hasattr(module, "add_fused_lm_head"):
        raise NothingToPatch("this TRL has no fused head")
    recognise(module, "add_fused_lm_head", FINGERPRINTS["TRL add_fused_lm_head"])
    for name in _NAMES:
        if not is_upstreams(getattr(module, name), "trl"):
            raise Unavailable(f"{name} has been replaced by code from {home(getattr(module, name))}")
    require_known(module._ChunkedLogProbFunction.forward, FINGERPRINTS["TRL ChunkedLogProbFunction.forward"])
    return _Head(module)


class _Head:
    """Takes the place of two globals that only TRL's fused forward reads. Calling it puts them back.

    That forward is a closure made for each model, so a splice would miss the trainers that exist already.
    """

    def __init__(self, module: ModuleType) -> None:
        self.module, self.use_triton, self.stock = module, module._use_triton, module._ChunkedLogProbFunction
        self.methods = self.stock.forward, self.stock.backward
        # Devices without a backend, such as Neuron, compile anew for each number of rows.
        self.device_types = {backend.device_type for backend in registry().backends}
        self.ours = dict(zip(_NAMES, (self.picks_rows, self), strict=True))
        vars(module).update(self.ours)

    def __call__(self) -> None:
        for name, stock in zip(_NAMES, (self.use_triton, self.stock), strict=True):
            if getattr(self.module, name) is self.ours[name]:
                setattr(self.module, name, stock)

    def displaced(self) -> str | None:
        gone = (name for name, ours in self.ours.items() if getattr(self.module, name) is not ours)
        return next((f"{name} has been replaced or reloaded" for name in gone), None)

    def picks_rows(self, device: torch.device) -> bool:
        return bool(self.use_triton(device)) or (device.type in self.device_types and not is_dynamo_compiling())

    def apply(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.stock.apply(*args)
        hidden, weight, bias, labels, temperature, _, softcap, scale, outputs, support_ids, score_ids = args[:11]
        vocab_size = args[11] if len(args) > 11 else None  # since TRL 1.21
        if self.use_triton(hidden.device):
            reason = "TRL's own kernels score only the labelled rows on this device"
        elif hidden.device.type not in self.device_types:
            reason = "no backend serves this device, so TRL scores every row"
        elif (self.stock.forward, self.stock.backward) != self.methods:
            reason = "TRL's ChunkedLogProbFunction has been changed, so it is given the labelled rows"
        elif bias is not None or softcap is not None or scale != 1 or support_ids is not None or score_ids is not None:
            reason = "with a bias, a soft cap, a scale, support_ids or score_ids, TRL's code scores the labelled rows"
        elif vocab_size not in (None, len(weight)):
            reason = "the head is wider than unpadded_vocab_size, so TRL's code scores the labelled rows"
        elif not _can_multiply(hidden, weight):
            reason = "the head is sharded by ZeRO-3, quantised or cast, so TRL's code scores the labelled rows"
        else:
            has_run.add("fused_loss")
            return _per_token(Factors(hidden, weight), labels, float(temperature), outputs)
        stepped_aside("fused_loss", reason, hidden.device)
        return self.stock.apply(*args)


def _can_multiply(hidden: Tensor, weight: Tensor) -> bool:
    """TRL casts the weight a tile at a time, and its backward gathers one of ZeRO-3's again."""
    are_plain = all(type(t) in PLAIN_TYPES and t.dtype in FLOATS for t in (hidden, weight))
    return are_plain and not hasattr(weight, "ds_id") and (hidden.dtype == weight.dtype or is_autocasting(hidden))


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


def _scoring(labels: Tensor, shift_labels: Tensor | None) -> AbstractContextManager[None]:
    if is_dynamo_compiling():
        return nullcontext()
    return scoring((pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels) != -100)


def tell_compact(module: ModuleType) -> Callable[[], None]:
    """The fused forward keeps the labels from the model. This reaches the trainers that are made from now on."""
    if not hasattr(module, "add_fused_lm_head"):  # an older TRL calls the model's own forward
        return lambda: None
    return rewrite(
        module,
        "add_fused_lm_head",
        pattern="backbone_outputs = getattr(self, backbone_attr)(*args, **kwargs)",
        fingerprint=FINGERPRINTS["TRL add_fused_lm_head"],
        template="with scoring(labels, shift_labels): ...",
        helpers={"scoring": _scoring},
    )
