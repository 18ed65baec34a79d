"""Launches, bytes and syncs of a full-size model: on an NPU, or else with the CUDA backend, which needs no GPU."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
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
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work
from accel.benchmarks.runner.columns import PEAK_MEMORY, metric, size
from accel.benchmarks.runner.counter import counting
from accel.benchmarks.runner.subject import USUAL_DROPOUT, Lora, Subject, always_token_one, train_step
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


def _cases(plan: BenchmarkPlan) -> Iterator["CountCase"]:
    is_npu = plan.device.type == "npu"
    for subject in plan.subjects(counted=True, usual="Qwen3-VL-8B", usual_lengths=[4096]):
        yield from (CountCase(name, subject, plan.device if is_npu else _CPU) for name in _CASES)
        yield from (LogprobsCase(name, subject, plan.device) for name in _LOGPROBS if is_npu)


class CountCase(ModelCase):
    @property
    def implementations(self) -> list[str]:
        liger = [] if self.device.type == "npu" else ["liger", "liger-tuned"]
        fused = ["accel-fused"] if self.name in ("training step", "forward") else []
        return ["stock", *liger, "accel", *fused]

    def warm_up(self, implementation: Implementation) -> Turn:
        return self.turn(implementation)  # counts do not vary, so this is the only turn

    def turn(self, implementation: Implementation) -> Turn:
        work, depths = _CASES[self.name]
        subjects = [self.subject.with_depth(*depth) for depth in depths] if depths else [self.subject]
        lora = _LORA.get(self.name)
        with (
            _as_on_a_gpu(implementation, self.device),
            accel_at_work(implementation, generating=work == "decode", adapted=bool(lora)) as turn,
        ):
            first, *others = (_count(subject, implementation, work, lora, self.device) for subject in subjects)
        if self.name != "training step":
            del first["peak_bytes"]  # peaks do not subtract
        return Turn(None, {name: n - sum(other[name] for other in others) for name, n in first.items()}, turn.note)


class LogprobsCase(CountCase):
    """The LM head alone, as `token_logprobs` and the trainers' `fused_loss` run it. The others score every token."""

    def turn(self, implementation: Implementation) -> Turn:
        (entropy, training), text = _LOGPROBS[self.name], self.subject.description["text_config"]
        head = torch.nn.Linear(text["hidden_size"], text["vocab_size"], False, "meta", self.subject.dtype)
        head.to_empty(device=self.device)
        hidden = head.weight.new_empty(self.subject.tokens, head.in_features).requires_grad_()
        labels = torch.zeros(len(hidden), dtype=torch.int64, device=self.device)
        if implementation.is_accel:
            labels[round(_SCORED * len(labels)) :] = -100
        with (
            _as_on_a_gpu(implementation, self.device),
            accel_at_work(implementation) as turn,
            torch.set_grad_enabled(training),
            counting(head) as totals,
        ):
            with torch.autocast(self.device.type, hidden.dtype, hidden.dtype != torch.float32):  # as trainers do
                logprobs = _logprobs(implementation, head, hidden, labels, entropy)[0]
            if training:
                logprobs.sum().backward()
        return Turn(metrics=dict(totals), note=turn.note)


def _logprobs(implementation: Implementation, head: Any, hidden: Tensor, labels: Tensor, entropy: bool) -> list[Tensor]:
    """The log-probs, and then the entropy if that is asked for."""
    if implementation.is_accel:
        losses, *rest = token_losses(Factors(hidden, head.weight), labels, entropy=entropy).unbind(-1)
        return [-losses, *rest]
    if implementation.logprobs:
        return implementation.logprobs(head(hidden), labels, entropy)
    logprobs = functional.log_softmax(head(hidden).float(), -1)
    picked = -functional.nll_loss(logprobs, labels, reduction="none")
    return [picked, -(logprobs.exp() * logprobs).sum(-1)] if entropy else [picked]


def _count(
    subject: Subject, implementation: Implementation, work: str, lora: Lora | None, device: torch.device
) -> dict[str, int]:
    # A replay would hide the launches that its graph holds.
    skip = [*implementation.options.get("skip", ()), "decode_graph"]
    model = subject.build(replace(implementation, options={**implementation.options, "skip": skip}), device)
    batch = subject.batch(model.config, device)
    if work == "decode":
        return _count_a_token(model.eval(), batch)
    model = (lora.adapt(model) if lora else model).train()
    with counting(model) as totals:
        train_step(model, batch, implementation, lora, backward=work == "train")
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
def _as_on_a_gpu(implementation: Implementation, device: torch.device) -> Iterator[None]:
    for dtype in (torch.bfloat16, torch.float16):
        has_wide_addmm(device, dtype)  # which remembers its check, and needs values for it
    if device.type == "npu":
        require("accel.backends.npu.attention").causal_mask(device)  # made once in a process, so not a step's work
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        # Nothing is computed, so the check would fail.
        patch(mock.patch.object(Candidate, "_check_once", lambda *args: None))  # noqa: PT008  (a mock keeps tensors)
        patch(mock.patch("accel.ops._rows._empty_strided_cpu", None))  # which the counter would not see
        # Below Python, where a replaced function would make the fusions fall back.
        patch(torch.library._scoped_library("aten", "IMPL")).impl("dropout", _fused_dropout, "AutogradCPU")
        if implementation.is_accel and device == _CPU:
            require("triton")
            _select.switch_off(_select.switched_off())  # forgets the choices made on either side of this
            stack.callback(lambda: _select.switch_off(_select.switched_off()))
            patch(mock.patch.object(registry(), "backends", [_cuda_backend()]))
            patch(mock.patch.object(registry(), "loaded", {}))
            patch(mock.patch("accel.backends.cuda.launch.processors", return_value=_PROCESSORS))
            philox = mock.Mock(threads=_PROCESSORS * 2048, generator=mock.Mock(philox_state=lambda count: (0, 0, 0)))
            patch(mock.patch("accel.backends.cuda.dropout_mask.philox_of", return_value=philox))
        patch(implementation.as_on_a_gpu())
        yield


def _fused_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """One launch that saves a bool mask, as on a GPU. The CPU's takes three, and saves floats."""
    return torch.native_dropout(x, p, training)[0] if training and p else x


@functools.cache
def _cuda_backend() -> Backend:
    return Backend("cuda", "cpu", require("accel.backends.cuda").kernels)


SUITE = Suite(
    "counts",
    "Count the kernel launches, memory traffic and host-device syncs of a full-size model. This needs no GPU.",
    _cases,
    title="Launches and memory traffic, counted",
    columns={
        "launches": metric("launches", "{:.0f}".format),
        "moved outside matmuls": metric("bytes_moved", size),
        "saved for backward": metric("bytes_saved", size),
        "peak above weights": PEAK_MEMORY,
        "host syncs": metric("host_syncs", "{:.0f}".format),
    },
    legend={
        "moved outside matmuls": "The bytes read and written by kernels other than matmul and attention.",
        "saved for backward": "The bytes that the forward pass keeps for the backward pass.",
        "peak above weights": "The most memory that tensors other than the weights hold at once.",
    },
    counts={"launches": "launches", "bytes_moved": "bytes moved", "bytes_saved": "bytes saved"},
    order=60,
    rounds=0,
)
