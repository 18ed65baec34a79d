"""Whole calls of `generate`: the time to the first token, and that of each later step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import accel
from accel import flops
from accel._models._generation import Generation, timed_generation
from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel._support._runtime import require, synchronize
from accel.benchmarks import vllm_suite
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.memory import peak_memory
from accel.benchmarks.op_suite import BEYOND_CACHES
from accel.benchmarks.race import Turn, sample
from accel.benchmarks.residence import Resident
from accel.benchmarks.subject import Subject, always_token_one

_WARM_UP_TOKENS = 8  # enough to capture a graph and replay it
_COPIES = 8  # in a turn


def cases(subject: Subject, device: torch.device, rows: Sequence[int], new_tokens: int) -> list["GenerateCase"]:
    return [GenerateCase(subject, device, count, max(rows), new_tokens) for count in rows]


@dataclass(frozen=True)
class GenerateCase:
    """Its seconds are those of one step, which makes a token for each row."""

    subject: Subject
    device: torch.device
    rows: int
    most_rows: int  # among the cases that share a worker, and so vLLM's engine
    new_tokens: int
    suite = "generate"

    @property
    def name(self) -> str:
        return "1 row" if self.rows == 1 else f"{self.rows} rows"

    @property
    def size(self) -> str:
        return f"{self.subject.size}; {self.new_tokens} new tokens"

    @property
    def contenders(self) -> list[str]:
        """`copy` is the yardstick: it measures the device's bandwidth in the same rounds."""
        no_cudnn = ["stock-no-cudnn"] if self.device.type == "cuda" else []
        no_graph = ["accel-no-graph"] if self.device.type in ("cuda", "npu") else []
        return ["stock", *no_cudnn, "compiled", "liger", "liger-tuned", "vllm", "accel", *no_graph, "copy"]

    def warm_up(self, contender: str) -> Turn:
        if contender == "copy":
            return Turn(metrics={"bytes": 2 * BEYOND_CACHES})
        metrics: dict[str, float] = {"tokens": self.rows, "bytes": self._bytes_per_step()}
        if contender == "vllm":
            self._through_vllm(_WARM_UP_TOKENS)
            return Turn(None, metrics, "unchecked, since it lays out its weights differently")
        generator = _generator_for(self, contender)
        with accel_at_work(contender, generating=True) as evidence, generator.resident():
            logits = generator.warm_up().logits
        if contender == "compiled" and not hasattr(generator.model, "_compiled_call"):
            raise Unavailable("generate did not compile this model")
        return Turn(None, metrics, evidence.note, sample(logits[0], logits[-1]))

    def turn(self, contender: str) -> Turn:
        if contender == "copy":
            return Turn(_time_a_copy(self.device))
        if contender == "vllm":
            prefill_seconds, seconds = self._through_vllm(self.new_tokens)
            return Turn(seconds, {"first_token_seconds": prefill_seconds})
        generator = _generator_for(self, contender)
        with generator.resident():
            if self.device.type != "cpu":
                generator.warm_up()  # refills the allocator's pool; and the weights have moved under a compiled graph
            before = accel.status().decoding
            with peak_memory(self.device, generator.idle_bytes) as metrics:
                run = generator.generate(keep_logits=False)
        metrics["first_token_seconds"] = run.prefill_seconds
        if contender == "accel" and self.device.type != "cpu":
            after = accel.status().decoding
            metrics["capture_seconds"] = after.capture_seconds - before.capture_seconds
            metrics["replayed"] = (after.replayed_steps - before.replayed_steps) / (self.new_tokens - 1)
        return Turn(run.seconds_per_token, metrics)

    def _through_vllm(self, new_tokens: int) -> tuple[float, float]:
        llm = vllm_suite.engine(self.subject, self.device, True, "stock", self.most_rows, self.new_tokens)
        lengths = self.subject.row_lengths(self.rows)
        return vllm_suite.timed_batch(llm, self.subject, lengths, min(new_tokens, self.new_tokens))

    def _bytes_per_step(self) -> int:
        """The least that the average step reads: its weights once, and each row's cache without the padding."""
        description = self.subject.description
        text = description["text_config"]
        if has_experts(description):  # those that some row picks, if the rows pick at random
            experts = text.get("num_experts") or text["num_local_experts"]
            unpicked = (1 - text["num_experts_per_tok"] / experts) ** self.rows
            text["num_experts_per_tok"] = round(experts * (1 - unpicked))
        work = flops.count(description, [1], backward=False)
        weights = (work.text_linear + work.lm_head) // 2  # a product and a sum for each
        cached_tokens = sum(self.subject.row_lengths(self.rows)) + self.rows * self.new_tokens // 2
        return weights * self.subject.dtype.itemsize + cached_tokens * self.subject.cache_bytes_per_token


class _Generator(Resident):
    def __init__(self, case: GenerateCase, contender: str) -> None:
        super().__init__(case.subject, contender, case.device)
        self.switch_to(case)
        self.model.eval().generation_config.eos_token_id = None  # so that no row stops early
        self.options: dict[str, Any] = {}
        if contender == "stock-no-cudnn":  # which plans anew for each length of the cache
            torch.backends.cuda.enable_cudnn_sdp(False)
        elif contender == "compiled":
            config = require("transformers").CompileConfig()
            config._compile_all_devices = True  # or a CPU or NPU would get the static cache alone
            self.options = {"cache_implementation": "static", "compile_config": config}

    def switch_to(self, case: GenerateCase) -> None:
        self.case = case
        self.batch = case.subject.padded_batch(self.model.config, self.device, case.rows)
        if self.contender == "compiled":  # or a second number of rows would get slower code for any number
            torch.compiler.reset()

    def warm_up(self) -> Generation:
        """Stops early rather than asking for fewer tokens, so that a static cache has the size that will be timed."""
        length = self.batch["input_ids"].shape[1] + _WARM_UP_TOKENS

        def is_done(ids: Tensor, scores: Tensor) -> Tensor:
            return ids.new_full(ids.shape[:1], ids.shape[1] >= length, dtype=torch.bool)

        return self.generate(steer=always_token_one, stopping_criteria=[is_done])

    def generate(self, **options: Any) -> Generation:
        return timed_generation(self.model, self.batch, self.case.new_tokens, **self.options, **options)


_generators: dict[tuple[Subject, str], _Generator] = {}


def _generator_for(case: GenerateCase, contender: str) -> _Generator:
    key = case.subject, contender
    if key not in _generators:
        _generators[key] = _Generator(case, contender)
    elif _generators[key].case != case:
        _generators[key].switch_to(case)
    return _generators[key]


def _time_a_copy(device: torch.device) -> float:
    source, target = torch.ones(2, BEYOND_CACHES // 4, dtype=torch.float32, device=device)
    target.copy_(source)
    synchronize(device)
    start = time.perf_counter()
    for _ in range(_COPIES):
        target.copy_(source)
    synchronize(device)
    return (time.perf_counter() - start) / _COPIES
