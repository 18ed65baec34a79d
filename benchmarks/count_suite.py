"""Launches, bytes and syncs of a full-size model: on an NPU, or else with the CUDA backend, which needs no GPU."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from accel import Backend
from accel._dispatch import _select
from accel._dispatch._verify import Candidate
from accel._loss._factors import Factors
from accel._loss._head import token_losses
from accel._models._generation import timed_generation
from accel._registry._discovery import registry
from accel._support._runtime import require
from accel.benchmarks import peers
from accel.benchmarks.counter import counting
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.lora import USUAL_DROPOUT, Lora
from accel.benchmarks.race import Turn
from accel.benchmarks.subject import Subject, always_token_one, forward_with_loss, train_step
from accel.ops._linear.matmul import has_wide_addmm

_CPU = torch.device("cpu")
_PROCESSORS = 132  # an H100's, which decides how many parts a weight's gradient has

# By case: the work, and the two depths (layers, blocks) whose difference it is, unless it is the whole.
_CASES = {
    "training step": ("train", None),
    "forward": ("forward", None),
    "text layer, training": ("train", ((2, 1), (1, 1))),
    "vision block, training": ("train", ((1, 2), (1, 1))),
    "decoding a token": ("decode", None),
    "text layer, decoding": ("decode", ((2, 1), (1, 1))),
    "text layer, LoRA": ("train", ((2, 1), (1, 1))),
    "text layer, LoRA with dropout": ("train", ((2, 1), (1, 1))),
}
_LORA = {"text layer, LoRA": Lora(), "text layer, LoRA with dropout": Lora(USUAL_DROPOUT)}
# The passes of a GRPO step through the LM head: whether each takes the entropy, and whether gradients.
_LOGPROBS = {
    "log-probs, reference pass": (False, False),
    "log-probs, with entropy": (True, False),
    "log-probs, update": (False, True),
    "log-probs, update with entropy": (True, True),  # which is only logged, as in TRL
}
_SCORED = 0.8  # of the tokens


def cases(subject: Subject, device: torch.device) -> list["CountCase"]:
    if device.type != "npu":
        return [CountCase(name, subject, _CPU) for name in _CASES]
    return [CountCase(name, subject, device) for name in _CASES] + [
        LogprobsCase(name, subject, device) for name in _LOGPROBS
    ]


@dataclass(frozen=True)
class CountCase:
    name: str
    subject: Subject
    device: torch.device
    suite = "counts"

    @property
    def size(self) -> str:
        return self.subject.size

    @property
    def contenders(self) -> list[str]:
        others = ["verl"] if self.device.type == "npu" else ["liger", "liger-tuned"]
        fused = ["accel-fused"] if self.name in ("training step", "forward") else []
        return ["stock", *others, "accel", *fused]

    def warm_up(self, contender: str) -> Turn:
        return self.turn(contender)  # counts do not vary, so this is the only turn

    def turn(self, contender: str) -> Turn:
        work, depths = _CASES[self.name]
        subjects = [self.subject.with_depth(*depth) for depth in depths] if depths else [self.subject]
        lora = _LORA.get(self.name)
        with (
            _as_on_a_gpu(contender, self.device),
            accel_at_work(contender, generating=work == "decode", adapted=bool(lora)) as evidence,
        ):
            first, *others = (_count(subject, contender, work, lora, self.device) for subject in subjects)
        if self.name != "training step":
            del first["peak_bytes"]  # peaks do not subtract
        metrics: dict[str, float] = {name: n - sum(other[name] for other in others) for name, n in first.items()}
        return Turn(metrics=metrics, note=evidence.note)


class LogprobsCase(CountCase):
    """The LM head alone, as `token_logprobs` and the trainers' `fused_loss` run it. The others score every token."""

    def turn(self, contender: str) -> Turn:
        (entropy, training), text = _LOGPROBS[self.name], self.subject.description["text_config"]
        head = torch.nn.Linear(text["hidden_size"], text["vocab_size"], False, "meta", self.subject.dtype)
        head.to_empty(device=self.device)
        hidden = head.weight.new_empty(self.subject.tokens, head.in_features).requires_grad_()
        labels = torch.zeros(len(hidden), dtype=torch.int64, device=self.device)
        if contender == "accel":
            labels[round(_SCORED * len(labels)) :] = -100
        with (
            _as_on_a_gpu(contender, self.device),
            accel_at_work(contender) as evidence,
            torch.set_grad_enabled(training),
            counting(head) as totals,
        ):
            with torch.autocast(self.device.type, hidden.dtype, hidden.dtype != torch.float32):  # as trainers do
                logprobs = _logprobs(contender, head, hidden, labels, entropy)[0]
            if training:
                logprobs.sum().backward()
        return Turn(metrics=dict(totals), note=evidence.note)


def _logprobs(contender: str, head: Any, hidden: Tensor, labels: Tensor, entropy: bool) -> list[Tensor]:
    """The log-probs, and then the entropy if that is asked for."""
    if contender == "accel":
        losses, *rest = token_losses(Factors(hidden, head.weight), labels, entropy=entropy).unbind(-1)
        return [-losses, *rest]
    if contender == "verl":
        return peers.verl_logprobs(head(hidden), labels, entropy)
    logprobs = functional.log_softmax(head(hidden).float(), -1)
    picked = -functional.nll_loss(logprobs, labels, reduction="none")
    return [picked, -(logprobs.exp() * logprobs).sum(-1)] if entropy else [picked]


def _count(subject: Subject, contender: str, work: str, lora: Lora | None, device: torch.device) -> dict[str, int]:
    # A replay would hide the launches that its graph holds.
    model = subject.build("accel-no-graph" if contender == "accel" else contender, device)
    batch = subject.batch(model.config, device)
    if work == "decode":
        return _count_a_token(model.eval(), batch)
    model = (lora.adapt(model) if lora else model).train()
    with counting(model) as totals:
        if work == "train":
            train_step(model, batch, contender, lora)
        else:
            forward_with_loss(model, batch, contender)
        return dict(totals)


def _count_a_token(model: Any, batch: dict[str, Tensor]) -> dict[str, int]:
    """The third that `generate` makes, by which time accel has moved the cache to where it stays."""
    marks: list[collections.Counter[str]] = []
    call = type(model).__call__

    def call_and_count_syncs(*args: Any, **kwargs: Any) -> Any:
        before = totals["host_syncs"]
        output = call(*args, **kwargs)
        totals["syncs_in_model"] += totals["host_syncs"] - before
        return output

    def mark(scores: Tensor) -> Tensor:
        before = totals.copy()
        forced = always_token_one(scores)
        totals.subtract(totals - before)  # the steering is not the model's work
        marks.append(before)
        return forced

    cached_tokens = batch["input_ids"].shape[1]
    with counting(model, cached_tokens) as totals, mock.patch.object(type(model), "__call__", call_and_count_syncs):
        timed_generation(model, batch, 3, mark)
    return {name: marks[2][name] - marks[1][name] for name in totals}


@contextlib.contextmanager
def _as_on_a_gpu(contender: str, device: torch.device) -> Iterator[None]:
    for dtype in (torch.bfloat16, torch.float16):
        has_wide_addmm(device, dtype)  # which remembers its check, and needs values for it
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        # Nothing is computed, so the check would fail.
        patch(mock.patch.object(Candidate, "_check_once", lambda *args: None))  # noqa: PT008  (a mock keeps tensors)
        patch(mock.patch("accel.ops._rows._empty_strided_cpu", None))  # which the counter would not see
        # Below Python, where a replaced function would make the fusions step aside.
        patch(torch.library._scoped_library("aten", "IMPL")).impl("dropout", _fused_dropout, "AutogradCPU")
        if contender.startswith("accel") and device == _CPU:
            require("triton")
            _select.switch_off(_select.switched_off())  # forgets the choices made on either side of this
            stack.callback(lambda: _select.switch_off(_select.switched_off()))
            patch(mock.patch.object(registry(), "backends", [_cuda_backend()]))
            patch(mock.patch.object(registry(), "loaded", {}))
            patch(mock.patch("accel.backends.cuda.launch.processors", return_value=_PROCESSORS))
            philox = mock.Mock(threads=_PROCESSORS * 2048, generator=mock.Mock(get_offset=int))
            patch(mock.patch("accel.backends.cuda.dropout_mask.philox_of", return_value=philox))
        elif contender.startswith("liger"):
            # Its loss has a much leaner path for CUDA tensors, which it picks by comparing with "cuda".
            patch(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
            loss = require("liger_kernel.ops.fused_linear_cross_entropy")
            for function in vars(loss).values():
                if isinstance(function, FunctionType) and function.__module__ == loss.__name__:
                    constants = tuple("cpu" if c == "cuda" else c for c in function.__code__.co_consts)
                    function.__code__ = function.__code__.replace(co_consts=constants)
        yield


def _fused_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """One launch that saves a bool mask, as on a GPU. The CPU's takes three, and saves floats."""
    return torch.native_dropout(x, p, training)[0] if training and p else x


@functools.cache
def _cuda_backend() -> Backend:
    return Backend("cuda", "cpu", require("accel.backends.cuda").kernels)
