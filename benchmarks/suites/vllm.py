"""vLLM's engine, stock and patched, eager and compiled. Each implementation has an engine in a process of its own."""

import time
from dataclasses import dataclass
from typing import Any

import torch

import accel
from accel._splicing._patching import is_installed
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.implementations.vllm import engine, prompt
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, sample
from accel.benchmarks.runner.columns import FIRST_TOKEN, TIMES, TOKENS_PER_SECOND

_DECODED = 32  # tokens


def _cases(plan: BenchmarkPlan) -> list["VllmCase"]:
    if not is_installed("vllm"):
        raise Unavailable("vllm is not installed")
    kinds = [(name, compiled) for compiled in (False, True) for name in ("prefill", "decode")]
    return [VllmCase(name, subject, plan.device, compiled) for subject in plan.subjects() for name, compiled in kinds]


@dataclass(frozen=True)
class VllmCase(ModelCase):
    compiled: bool
    implementations = ("stock", "accel")

    @property
    def size(self) -> str:
        return f"{self.subject.size}; {'compiled' if self.compiled else 'eager'}"

    def warm_up(self, implementation: Implementation) -> Turn:
        llm = engine(self.subject, self.device, self.compiled, implementation, 1, _DECODED)
        last = self._generate(llm, 3, logprobs=-1).outputs[0].logprobs[-1]
        logits = torch.tensor([last[token].logprob for token in sorted(last)])
        metrics: dict[str, float] = {"tokens": 1 if self.name == "decode" else self.subject.tokens}
        return Turn(None, metrics, _what_accel_does() if implementation.is_accel else "", sample(logits))

    def turn(self, implementation: Implementation) -> Turn:
        llm = engine(self.subject, self.device, self.compiled, implementation, 1, _DECODED)
        start = time.monotonic()  # the engine's clock
        request = self._generate(llm, _DECODED)
        seconds = (time.monotonic() - start) / len(request.outputs[0].token_ids)
        return Turn(seconds, {"first_token_seconds": request.metrics.first_token_ts - start})

    def _generate(self, llm: Any, decoded: int, logprobs: int | None = None) -> Any:
        """Decoding starts from a prompt of four tokens, and every implementation is made to decode the same text."""
        decode = self.name == "decode"
        options = require("vllm").SamplingParams(
            temperature=0, max_tokens=decoded if decode else 1, allowed_token_ids=[1], logprobs=logprobs
        )
        request = {"prompt_token_ids": [2, 3, 4, 5]} if decode else prompt(self.subject, self.subject.tokens)
        return llm.generate([request], options, use_tqdm=False)[0]


def _what_accel_does() -> str:
    """Where vLLM compiles the text model, the kernels are the vision tower's."""
    status = accel.status()
    patches = [p for p in status.patches if p.module.startswith("vllm")]
    if not any(p.state == "applied" and p.name != "vllm_engine" for p in patches):
        raise Unavailable(f"none of accel's patches for vLLM was applied ({patches[-1].reason})")
    kernels = ", ".join(sorted({k.op for k in status.kernels if k.calls})) or "none"
    skipped = [f"{p.name}: {p.reason}" for p in patches if p.state == "skipped" and p.cause != "not asked for"]
    return "; ".join([f"kernels that ran: {kernels}", *skipped])


SUITE = Suite(
    "vllm",
    "Time the vLLM engine with and without accel.",
    _cases,
    title="vLLM, measured",
    columns=TIMES | {"tokens/s": TOKENS_PER_SECOND, "first token": FIRST_TOKEN},
    rounds=9,
    time_limit=600,
    import_ahead=None,  # the engine's environment has to be set first
)
