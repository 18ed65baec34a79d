"""vLLM's engine, stock and patched, eager and compiled. Each contender has an engine in a process of its own."""

import functools
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import accel
from accel._models import tiny_inputs, tiny_model
from accel._models._building import new_config
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.race import Turn, sample
from accel.benchmarks.subject import Subject, fill

_DECODED = 32  # tokens


def cases(subject: Subject, device: torch.device) -> list["VllmCase"]:
    return [VllmCase(name, subject, device, compiled) for compiled in (False, True) for name in ("prefill", "decode")]


@dataclass(frozen=True)
class VllmCase:
    name: str
    subject: Subject
    device: torch.device
    compiled: bool
    suite = "vllm"

    @property
    def size(self) -> str:
        return f"{self.subject.size}; {'compiled' if self.compiled else 'eager'}"

    @property
    def contenders(self) -> list[str]:
        return ["stock", "accel"]

    def warm_up(self, contender: str) -> Turn:
        llm = engine(self.subject, self.device, self.compiled, contender)
        last = self._generate(llm, 3, logprobs=-1).outputs[0].logprobs[-1]
        logits = torch.tensor([last[token].logprob for token in sorted(last)])
        metrics: dict[str, float] = {"tokens": 1 if self.name == "decode" else self.subject.tokens}
        return Turn(None, metrics, _what_accel_does() if contender == "accel" else "", sample(logits))

    def turn(self, contender: str) -> Turn:
        llm = engine(self.subject, self.device, self.compiled, contender)
        start = time.monotonic()  # the engine's clock
        request = self._generate(llm, _DECODED)
        seconds = (time.monotonic() - start) / len(request.outputs[0].token_ids)
        return Turn(seconds, {"first_token_seconds": request.metrics.first_token_ts - start})

    def _generate(self, llm: Any, decoded: int, logprobs: int | None = None) -> Any:
        """Decoding starts from a prompt of four tokens, and every contender is made to decode the same text."""
        decode = self.name == "decode"
        options = require("vllm").SamplingParams(
            temperature=0, max_tokens=decoded if decode else 1, allowed_token_ids=[1], logprobs=logprobs
        )
        prompt = {"prompt_token_ids": [2, 3, 4, 5]} if decode else _prompt(self.subject, self.subject.tokens)
        return llm.generate([prompt], options, use_tqdm=False)[0]


def timed_batch(llm: Any, subject: Subject, lengths: list[int], new_tokens: int) -> tuple[float, float]:
    """The seconds until every row has its first token, and those of each step from then on."""
    options = require("vllm").SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    prompts = [_prompt(subject, tokens) for tokens in lengths]
    start = time.monotonic()  # the engine's clock
    outputs = llm.generate(prompts, options, use_tqdm=False)
    end = time.monotonic()
    prefill_end = max(output.metrics.first_token_ts for output in outputs)
    return prefill_end - start, (end - prefill_end) / (new_tokens - 1)


@functools.cache
def _prompt(subject: Subject, tokens: int) -> dict[str, Any]:
    vision, grids = subject.description["vision_config"], subject.grids
    side, image_tokens = grids[0][1] * vision["patch_size"], (grids[0][1] // vision["spatial_merge_size"]) ** 2
    images = [tiny_inputs.generated_image().rotate(angle).resize((side, side)) for angle in range(len(grids))]
    text = "x" * (tokens - len(grids) * (image_tokens + 2))  # a token for each byte
    return {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>" * len(grids) + text,
        "multi_modal_data": {"image": images},
    }


@functools.cache
def engine(
    subject: Subject, device: torch.device, compiled: bool, contender: str, rows: int = 1, new_tokens: int = _DECODED
) -> Any:
    # In this process, on loopback, and with no report to anyone.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if contender == "accel":
        accel.patch_all()
    else:
        os.environ["ACCEL_DISABLE"] = "1"  # or ACCEL_VLLM would patch stock too
    platform = require("vllm.platforms").current_platform
    if platform.device_type != device.type or device.index:
        raise Unavailable(f"this vLLM runs on {platform.device_type or 'no device here'}, from its first device on")
    length = subject.tokens + new_tokens + 256
    llm = require("vllm").LLM(
        _checkpoint(subject).name,
        load_format="dummy",
        dtype=subject.dtype,
        enforce_eager=not compiled,
        max_model_len=length,
        max_num_batched_tokens=rows * length,  # the whole prefill in one step, as in transformers
        max_num_seqs=rows,
        kv_cache_memory_bytes=(rows + 3) * length * subject.cache_bytes_per_token,
        gpu_memory_utilization=0.1,  # only checked at the start, when the other contender may hold most of the device
        limit_mm_per_prompt={"image": len(subject.grids), "video": 0},
        # Each round has to do all its work.
        enable_prefix_caching=False,
        mm_processor_cache_gb=0,
        logprobs_mode="raw_logits",
        max_logprobs=-1,
        disable_log_stats=False,  # for the time of each request's first token
    )
    llm.apply_model(fill)
    return llm


@functools.cache
def _checkpoint(subject: Subject) -> tempfile.TemporaryDirectory[str]:
    """Without weights. The special tokens are those of a byte-level tokenizer."""
    folder, description = tempfile.TemporaryDirectory(prefix="accel-"), subject.description
    if description["text_config"]["vocab_size"] <= tiny_model.VIDEO:
        raise Unavailable(f"the vocabulary must have at least {tiny_model.VIDEO + 1} tokens")
    special = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    description |= dict(zip(special, range(tiny_model.START, tiny_model.VIDEO + 1), strict=True))
    config = new_config(description)
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    config.save_pretrained(Path(folder.name))
    tiny_inputs.byte_level_processor(description["vision_config"]["patch_size"]).save_pretrained(folder.name)
    return folder


def _what_accel_does() -> str:
    """Where vLLM compiles the text model, the kernels are the vision tower's."""
    status = accel.status()
    patches = [p for p in status.patches if p.module.startswith("vllm")]
    if not any(p.state == "applied" and p.name != "vllm_engine" for p in patches):
        raise Unavailable(f"no patch applies ({patches[-1].reason})")
    kernels = ", ".join(sorted({k.op for k in status.kernels if k.calls})) or "none"
    return "; ".join(
        [f"kernels that ran: {kernels}", *(f"{p.name}: {p.reason}" for p in patches if p.state == "skipped")]
    )
