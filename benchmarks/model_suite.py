"""Whole steps of a model. Each contender has a process of its own, since patches are global."""

import gc
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import accel
from accel import flops
from accel._models._generation import timed_generation
from accel._support._runtime import require, synchronize
from accel.benchmarks import peers
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.lora import USUAL_DROPOUT, Lora
from accel.benchmarks.memory import peak_memory
from accel.benchmarks.race import Turn, sample
from accel.benchmarks.residence import Resident
from accel.benchmarks.subject import Subject, always_token_one, train_step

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
_CAPTURE_NOTE = f"a graph's capture is spread over only {_DECODED} tokens; the generate suite times whole answers"


def cases(subject: Subject, device: torch.device, peak_tflops: float | None) -> list["ModelCase"]:
    return [ModelCase(name, subject, device, peak_tflops) for name in WORKLOADS]


@dataclass(frozen=True)
class ModelCase:
    name: str
    subject: Subject
    device: torch.device
    peak_tflops: float | None
    suite = "models"

    @property
    def size(self) -> str:
        return self.subject.size

    @property
    def lora(self) -> Lora | None:
        return _LORA.get(self.name)

    @property
    def has_fp32_adapters(self) -> bool:
        return bool(self.lora and self.lora.in_fp32)

    @property
    def contenders(self) -> list[str]:
        # Many processors have no bf16 matmul, and a careful user runs fp32 on them.
        fp32 = ["stock-fp32"] if self.device.type == "cpu" and self.subject.dtype != torch.float32 else []
        verl = ["verl"] if self.device.type == "npu" else []
        fused = ["accel-fused"] if "step" in self.name else []
        # The compiler would start anew for each of these cases, and draw other masks than stock's.
        others = [] if self.has_fp32_adapters else ["compiled", "hub-kernels"]
        return ["stock", *fp32, *others, "liger", "liger-tuned", *verl, "accel", *fused]

    def warm_up(self, contender: str) -> Turn:
        runner = runner_for(self, contender)
        with accel_at_work(contender, adapted=self.has_fp32_adapters) as evidence, runner.resident():
            if self.name == _VARYING:
                runner.next_batch()  # so that a compiler has seen the lengths change
            answers = sample(*runner.step()[1])
        metrics = self._work(runner) | ({"peak_tflops": self.peak_tflops} if self.peak_tflops else {})
        captured = self.name == "decode" and accel.status().decoding.captures
        notes = [evidence.note, _CAPTURE_NOTE if captured else ""]
        return Turn(None, metrics, "; ".join(filter(None, notes)), answers)

    def turn(self, contender: str) -> Turn:
        runner = runner_for(self, contender)
        with runner.resident():
            if self.device.type != "cpu":
                runner.step()  # refills the allocator's pool
            if self.name == _VARYING:
                runner.next_batch()
            with peak_memory(self.device, runner.idle_bytes) as metrics:
                seconds = runner.step()[0]
        return Turn(seconds, metrics | self._work(runner))

    def _work(self, runner: "Runner") -> dict[str, float]:
        tokens, grids = self.subject.varied(runner.batches_seen)
        return {"tokens": 1 if self.name == "decode" else tokens, "flops": self._flops(runner.contender, tokens, grids)}

    def _flops(self, contender: str, tokens: int, grids: list[list[int]]) -> float:
        config = self.subject.description
        if self.name == "prefill":  # which makes logits for the last token alone
            work = flops.count(config, [tokens], grids, backward=False)
            return work.total - work.lm_head + work.lm_head // tokens
        if self.name == "decode":
            before, after = (flops.count(config, [n], backward=False).total for n in (tokens, tokens + _DECODED))
            return (after - before) // _DECODED
        lora, rows = bool(self.lora), tokens // 4 if contender == "accel-fused" else None
        return flops.count(config, [tokens], grids, labelled_tokens=rows, frozen_vision=lora, frozen_text=lora).total


class Runner(Resident):
    def __init__(self, case: ModelCase, contender: str) -> None:
        super().__init__(case.subject, contender, case.device)
        self.case = case
        self.batch, self.batches_seen = case.subject.batch(self.model.config, case.device), 0
        if contender == "compiled":
            _compile(self.model)
        elif contender == "hub-kernels":
            peers.use_hub_kernels(self.model)
        if case.lora:
            self.model = case.lora.adapt(self.model)

    def switch_to(self, case: ModelCase) -> None:
        if case != self.case and self.batches_seen:
            self.batch, self.batches_seen = case.subject.batch(self.model.config, case.device), 0
        self.case = case

    def next_batch(self) -> None:
        self.batches_seen += 1
        self.batch = self.case.subject.batch(self.model.config, self.case.device, self.batches_seen)

    def step(self) -> tuple[float, list[Tensor]]:
        """Seconds, and results to check."""
        if self.case.name in ("prefill", "decode"):
            decode = self.case.name == "decode"
            new_tokens = 1 + _DECODED if decode else 1
            run = timed_generation(self.model.eval(), self.batch, new_tokens, always_token_one)
            return run.seconds_per_token if decode else run.prefill_seconds, [run.logits[-1]]
        self.model.train().zero_grad()
        torch.manual_seed(0)  # so that all contenders drop the same values
        synchronize(self.case.device)
        start = time.perf_counter()
        loss = train_step(self.model, self.batch, self.contender, self.case.lora)
        synchronize(self.case.device)
        seconds = time.perf_counter() - start
        # Early in the model, so that it has come through the whole backward.
        first_layer = (p for name, p in self.model.named_parameters() if "layers.0.self_attn.v_proj" in name)
        return seconds, [loss, next(p.grad for p in first_layer if p.grad is not None)]


_runners: dict[tuple[Subject, str], Runner] = {}


def runner_for(case: ModelCase, contender: str) -> Runner:
    """Cases share a model unless their adapters differ."""
    key = case.subject, contender
    if key in _runners and _runners[key].case.lora != case.lora:
        del _runners[key]
        gc.collect()  # before the next one's memory is needed
    if key not in _runners:
        _runners[key] = Runner(case, contender)
    _runners[key].switch_to(case)
    return _runners[key]


def _compile(model: Any) -> None:
    """The repeated blocks and the loss. The whole model breaks on the images' shapes, and takes far longer."""
    # Or each layer that uses the cache would be compiled for its own index, which takes minutes in all.
    cache = require("transformers").DynamicCache
    cache.update = torch.compiler.disable(cache.update)
    torch._dynamo.config.allow_unspec_int_on_nn_module = True
    torch._dynamo.config.recompile_limit = 64
    for block in (*model.model.language_model.layers, *model.model.visual.blocks):
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
