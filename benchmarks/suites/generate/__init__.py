"""Calls of `generate`: their steps, whole rollouts and short answers, sampling alone, and speculation."""

from collections.abc import Hashable
from dataclasses import replace
from typing import cast

import torch

from accel.benchmarks.runner import BenchmarkPlan, ModelCase, Suite
from accel.benchmarks.runner.columns import (
    ERROR,
    FIRST_TOKEN,
    PEAK_MEMORY,
    TIMES,
    TOKENS_PER_SECOND,
    bandwidth,
    metric,
    speed_up_over,
)
from accel.benchmarks.runner.result_file import CaseRows, Row
from accel.benchmarks.runner.subject import SMOLLM2, Subject, TextSubject
from accel.benchmarks.runner.suite import Case
from accel.benchmarks.suites.generate.calls import AnswerCase, RolloutCase
from accel.benchmarks.suites.generate.rounds import RoundCase, round_cases
from accel.benchmarks.suites.generate.sampling import SamplingCase, sampling_cases
from accel.benchmarks.suites.generate.speculation import ArrangedCase, trained_cases
from accel.benchmarks.suites.generate.steps import GenerateCase, QloraCase, TextCase

__all__ = ["SUITE", "AnswerCase", "GenerateCase", "QloraCase", "RolloutCase", "SamplingCase", "TextCase"]


def _cases(plan: BenchmarkPlan) -> list[Case]:
    """Only the first kind has "row" in its names, so that `--cases` can pick it. It alone runs at every length."""
    device, rows = plan.device, plan.options.rows or [1, 8, 32]
    new_tokens = plan.options.new_tokens or plan.by_device(cpu=16, accelerator=256)
    subjects = plan.subjects(usual_lengths=plan.by_device(cpu=[32, 128], accelerator=[1024, 4096]))
    first, names = subjects[0], {n: "1 row" if n == 1 else f"{n} rows" for n in rows}

    def by_batch_size(kind: type[GenerateCase], name: str, subject: Subject) -> list[GenerateCase]:
        return [kind(f"{name}, batch size {n}", subject, device, n, max(rows), new_tokens) for n in rows]

    cases: list[Case] = [
        *(GenerateCase(names[n], each, device, n, max(rows), new_tokens) for each in subjects for n in rows),
        *(AnswerCase(f"answer of {n} tokens", first, device, n) for n in (3, 4)),
        RolloutCase("rollout", first, device, new_tokens),
        *by_batch_size(QloraCase, "QLoRA", first),
        *sampling_cases(plan, first),
        ArrangedCase("speculation, arranged", first, device, new_tokens),
    ]
    if device.type == "cpu":  # beside llama.cpp, whose 16-bit types need a 16-bit stock to be compared with
        in_16_bits = first if plan.options.dtype else replace(first, dtype=torch.bfloat16)
        cases += by_batch_size(TextCase, "text", in_16_bits)
        cases += by_batch_size(
            TextCase, "SmolLM2", TextSubject.of("SmolLM2-135M", SMOLLM2, first.tokens, in_16_bits.dtype)
        )
        cases += trained_cases(plan)
    else:
        cases += round_cases(first, device)
    return cases


def _worker_key(case: Case) -> Hashable:
    """A worker keeps one model, but every vLLM engine. Counting leaves its kernels unchecked."""
    return cast(ModelCase, case).subject.tokens, isinstance(case, RoundCase)


def _over_plain(row: Row, rows: CaseRows) -> str:
    return speed_up_over("accel")["speed-up over accel"](row, rows) if "accel-drafts" in rows else ""


def _ceiling(row: Row, rows: CaseRows) -> str:
    """The tokens per second of a step that only read its bytes, as fast as the copy moved its own."""
    copy = rows.get("copy")
    if not (copy and copy.seconds and "bytes" in copy.metrics and row.metrics.get("bytes") and "tokens" in row.metrics):
        return ""
    return f"{row.metrics['tokens'] * copy.metrics['bytes'] / copy.median / row.metrics['bytes']:.1f}"


SUITE = Suite(
    "generate",
    "Time generate(), including sampling and speculative decoding. On a CPU, some cases download a small model.",
    _cases,
    title="Generation, measured",
    columns={
        **TIMES,
        "tokens/s": TOKENS_PER_SECOND,
        "tokens/s ceiling": _ceiling,
        "bandwidth": bandwidth,
        "first token": FIRST_TOKEN,
        "peak memory": PEAK_MEMORY,
        "difference": ERROR,
    },
    optional_columns={
        "speed-up over accel": _over_plain,
        "tokens per round": metric("tokens_per_round", "{:.2f}".format),
        "rounds with a draft": metric("drafted_rounds", "{:.0%}".format),
        "launches": metric("launches", "{:.0f}".format),
        "drafter launches": metric("drafter_launches", "{:.0f}".format),
        "host syncs": metric("host_syncs", "{:.0f}".format),
    },
    legend={
        "time": 'The median time of one decoding step, or of a whole call if the title says "whole calls".',
        "tokens/s": "The new tokens generated in a second, over all the sequences of the batch.",
        "tokens/s ceiling": "The rate that a step would reach if it only had to read the weights and the KV cache.",
        "tokens per round": "The mean number of tokens that a round of speculative decoding produced.",
        "rounds with a draft": "The share of the rounds of speculative decoding that had a draft to check.",
        "drafter launches": 'The kernel launches of the drafter, which are not included in "launches".',
    },
    order=30,
    rounds=3,
    time_limit=600,
    worker_key=_worker_key,
)
