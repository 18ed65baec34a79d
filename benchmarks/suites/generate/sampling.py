"""The time from a step's logits to its tokens, within a real call of `generate` on a model of next to no size."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._support._runtime import synchronize
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Turn, accel_at_work
from accel.benchmarks.runner.subject import SMOLLM2, Subject, TextSubject
from accel.benchmarks.suites.generate.calls import QWEN_SAMPLING

_SETTINGS = {
    "sampling, Qwen's defaults": QWEN_SAMPLING,
    "sampling, TRL's defaults": {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
}
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
_ROWS, _STEPS = 8, 16
_SPREAD = 3  # of the logits, which then tie in bf16 as a trained model's do


def sampling_cases(plan: BenchmarkPlan, beside: Subject) -> list["SamplingCase"]:
    """With a whole vocabulary, also where the other cases have a part of it by default."""
    vocabulary = beside.text_config["vocab_size"] if plan.options.model else plan.options.vocab or 151936
    description = SMOLLM2 | _SIZES | {"num_hidden_layers": 1, "vocab_size": vocabulary}
    subject = TextSubject.of("sampling", description, beside.tokens, beside.dtype)
    return [SamplingCase(name, subject, plan.device) for name in _SETTINGS]


@dataclass(frozen=True)
class SamplingCase(ModelCase):
    """Its seconds are those of one step. The model's logits give way to seeded ones, so the tokens must be stock's."""

    implementations = ("stock", "accel")
    tolerance = 0

    @property
    def size(self) -> str:
        return f"sampling alone; batch size {_ROWS}, vocabulary {self.subject.text_config['vocab_size']}"

    def warm_up(self, implementation: Implementation) -> Turn:
        with accel_at_work(implementation) as turn:
            turn.answers = [self._sample(implementation)[1].flatten().float().tolist()]
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        return Turn(self._sample(implementation)[0], {"tokens": _ROWS})

    def _sample(self, implementation: Implementation) -> tuple[float, Tensor]:
        generator = torch.Generator().manual_seed(0)
        starts: list[float] = []
        seconds: list[float] = []

        def start(ids: Tensor, scores: Tensor) -> Tensor:
            scores.copy_(torch.randn(scores.shape, generator=generator).mul_(_SPREAD).bfloat16())
            synchronize(self.device)
            starts.append(time.perf_counter())
            return scores

        def stop(ids: Tensor, scores: Tensor) -> Tensor:
            synchronize(self.device)
            seconds.append(time.perf_counter() - starts[-1])
            return ids.new_zeros(len(ids), dtype=torch.bool)

        resident, ids = self.resident(implementation), torch.zeros(_ROWS, 1, dtype=torch.long, device=self.device)
        resident.model.eval().generation_config.eos_token_id = None
        torch.manual_seed(0)
        with resident.on_device():
            sequences = resident.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=_STEPS,
                logits_processor=[start],
                stopping_criteria=[stop],
                **_SETTINGS[self.name],
            )
        return sum(seconds) / len(seconds), sequences
