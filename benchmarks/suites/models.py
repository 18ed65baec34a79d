"""Whole steps of a model."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import accel
from accel import flops
from accel._models._generation import timed_generation
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.columns import PEAK_MEMORY, TIMES, TOKENS_PER_SECOND, per_second
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.runner.result_file import CaseRows, Row
from accel.benchmarks.runner.subject import USUAL_DROPOUT, Lora, always_token_one, train_step

_VARYING = "varying-length step"
_LORA = {
    "LoRA step": Lora(in_fp32=False),
    "fp32 LoRA step": Lora(),
    "fp32 LoRA step with dropout": Lora(USUAL_DROPOUT),
    "fp32 LoRA step with checkpointing": Lora(checkpointing=True),
    "fp32 LoRA step with dropout and checkpointing": Lora(USUAL_DROPOUT, checkpointing=True),
}
WORKLOADS = ["prefill", "decode", "fine-tuning step", _VARYING, *_LORA]
_DECODED = 16  # tokens
_CAPTURE_NOTE = (
    f"graph capture is included, and spread over only {_DECODED} tokens; the generate suite times long answers"
)
_batches_seen: collections.Counter[tuple["StepCase", Implementation]] = collections.Counter()


def _cases(plan: BenchmarkPlan) -> list["StepCase"]:
    peak = plan.options.peak_tflops
    if not peak and plan.dtype != torch.float32:  # the table is for half precision
        with contextlib.suppress(ValueError):
            peak = flops.peak_tflops(plan.device)
    return [StepCase(name, subject, plan.device, peak) for subject in plan.subjects() for name in WORKLOADS]


@dataclass(frozen=True)
class StepCase(ModelCase):
    peak_tflops: float | None

    @property
    def lora(self) -> Lora | None:
        return _LORA.get(self.name)

    @property
    def has_fp32_adapters(self) -> bool:
        return bool(self.lora and self.lora.in_fp32)

    @property
    def implementations(self) -> list[str]:
        fused = ["accel-fused"] if "step" in self.name else []
        # The compiler would start anew for each of these cases, and draw other masks than stock's.
        others = [] if self.has_fp32_adapters else ["compiled", "hub-kernels"]
        return ["stock", *others, "liger", "liger-tuned", "accel", *fused]

    def warm_up(self, implementation: Implementation) -> Turn:
        resident = self.resident(implementation, lora=self.lora)
        with accel_at_work(implementation, adapted=self.has_fp32_adapters) as turn, resident.on_device():
            turn.answers = sample(*self._step(resident, self._batch(resident, advance=True))[1])
        turn.metrics |= self._work(implementation) | ({"peak_tflops": self.peak_tflops} if self.peak_tflops else {})
        if self.name == "decode" and accel.status().decoding.captures:
            turn.note = "; ".join(filter(None, [turn.note, _CAPTURE_NOTE]))
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        resident = self.resident(implementation, lora=self.lora)
        with resident.measuring(rehearsal=lambda: self._step(resident, self._batch(resident))) as metrics:
            seconds = self._step(resident, self._batch(resident, advance=True))[0]
        return Turn(seconds, metrics | self._work(implementation))

    @contextlib.contextmanager
    def traced_step(self, implementation: Implementation) -> Iterator[Callable[[], Any]]:
        resident = self.resident(implementation, lora=self.lora)
        with resident.on_device():
            yield partial(self._step, resident, self._batch(resident))

    def _batch(self, resident: ResidentModel, advance: bool = False) -> dict[str, Tensor]:
        """The varying step's warm-up advances too, so that a compiler has seen the lengths change."""
        if advance and self.name == _VARYING:
            _batches_seen[self, resident.implementation] += 1
        return self.subject.batch(resident.model.config, self.device, _batches_seen[self, resident.implementation])

    def _step(self, resident: ResidentModel, batch: dict[str, Tensor]) -> tuple[float, list[Tensor]]:
        """Seconds, and results to check."""
        model = resident.model
        if self.name in ("prefill", "decode"):
            decode = self.name == "decode"
            run = timed_generation(model.eval(), batch, 1 + _DECODED if decode else 1, always_token_one)
            return run.seconds_per_token if decode else run.prefill_seconds, [run.logits[-1]]
        model.train().zero_grad()
        torch.manual_seed(0)  # so that all implementations drop the same values
        seconds, loss = timed(lambda: train_step(model, batch, resident.implementation, self.lora), self.device)
        # Early in the model, so that it has come through the whole backward.
        first_layer = (p for name, p in model.named_parameters() if "layers.0.self_attn.v_proj" in name)
        return seconds, [loss, next(p.grad for p in first_layer if p.grad is not None)]

    def _work(self, implementation: Implementation) -> dict[str, float]:
        tokens, grids = self.subject.varied(_batches_seen[self, implementation])
        return {"tokens": 1 if self.name == "decode" else tokens, "flops": self._flops(implementation, tokens, grids)}

    def _flops(self, implementation: Implementation, tokens: int, grids: list[list[int]]) -> float:
        config = self.subject.description
        if self.name == "prefill":  # which makes logits for the last token alone
            work = flops.count(config, [tokens], grids, backward=False)
            return work.total - work.lm_head + work.lm_head // tokens
        if self.name == "decode":
            before, after = (flops.count(config, [n], backward=False).total for n in (tokens, tokens + _DECODED))
            return (after - before) // _DECODED
        lora = bool(self.lora)
        rows = tokens // 4 if implementation.options.get("fused_loss") else None
        return flops.count(config, [tokens], grids, labelled_tokens=rows, frozen_vision=lora, frozen_text=lora).total


def _mfu(row: Row, rows: CaseRows) -> str:
    peak = row.metrics.get("peak_tflops")
    return per_second("flops", lambda rate: f"{rate / peak / 1e12:.1%}" if peak else "unknown")(row, rows)


SUITE = Suite(
    "models",
    "Time the prefill, the decoding and the training steps of a model.",
    _cases,
    title="Model steps, measured",
    columns={
        **TIMES,
        "tokens/s": TOKENS_PER_SECOND,
        "peak memory": PEAK_MEMORY,
        "TFLOP/s": per_second("flops", lambda rate: f"{rate / 1e12:.3g}"),
        "MFU": _mfu,
    },
    legend={"MFU": "Model FLOPs utilisation: the TFLOP/s of the step, as a share of the peak of the device."},
    order=20,
    is_default=True,
    traced_step=StepCase.traced_step,
)
