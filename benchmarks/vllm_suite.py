"""vLLM's engine, stock and patched, eager and compiled. Each contender has an engine in a process of its own."""

import functools
import os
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
        llm = _engine(self.subject, self.device, self.compiled, contender)
        last = self._generate(llm, 3, logprobs=-1).logprobs[-1]
        logits = torch.tensor([last[token].logprob for token in sorted(last)])
        metrics: dict[str, float] = {"tokens": 1 if self.name == "decode" else self.subject.tokens}
        return Turn(None, metrics, _what_accel_does() if contender == "accel" else "", sample(logits))

    def turn(self, contender: str) -> Turn:
        llm = _engine(self.subject, self.device, self.compiled, contender)
        start = time.perf_counter()
        tokens = self._generate(llm, _DECODED).token_ids
        return Turn((time.perf_counter() - start) / len(tokens))

    def _generate(self, llm: Any, decoded: int, logprobs: int | None = None) -> Any:
        """Decoding starts from a prompt of four tokens, and every contender is made to decode the same text."""
        decode = self.name == "decode"
        options = require("vllm").SamplingParams(
            temperature=0, max_tokens=decoded if decode else 1, allowed_token_ids=[1], logprobs=logprobs
        )
        prompt = {"prompt_token_ids": [2, 3, 4, 5]} if decode else _prompt(self.subject)
        return llm.generate([prompt], options, use_tqdm=False)[0].outputs[0]


@functools.cache
def _prompt(subject: Subject) -> dict[str, Any]:
    vision, grids = subject.description["vision_config"], subject.grids
    side, image_tokens = grids[0][1] * vision["patch_size"], (grids[0][1] // vision["spatial_merge_size"]) ** 2
    images = [tiny_inputs.generated_image().rotate(angle).resize((side, side)) for angle in range(len(grids))]
    text = "x" * (subject.tokens - len(grids) * (image_tokens + 2))  # a token for each byte
    return {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>" * len(grids) + text,
        "multi_modal_data": {"image": images},
    }


@functools.cache
def _engine(subject: Subject, device: torch.device, compiled: bool, contender: str) -> Any:
    # In this process, on loopback, and with no report to anyone.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if contender == "accel":
        accel.patch_all()
    else:
        os.environ["ACCEL_DISABLE"] = "1"  # or ACCEL_VLLM would patch stock too
    platform = require("vllm.platforms").current_platform
    if platform.device_type != device.type or device.index:
        raise Unavailable(f"this vLLM runs on {platform.device_type or 'no device here'}, from its first device on")
    text = subject.description["text_config"]
    length = subject.tokens + _DECODED + 256
    cache_width = 2 * text["num_hidden_layers"] * text["num_key_value_heads"] * text.get("head_dim", 128)
    llm = require("vllm").LLM(
        _checkpoint(subject).name,
        load_format="dummy",
        dtype=subject.dtype,
        enforce_eager=not compiled,
        max_model_len=length,
        max_num_batched_tokens=length,
        max_num_seqs=1,
        kv_cache_memory_bytes=4 * length * cache_width * subject.dtype.itemsize,
        gpu_memory_utilization=0.1,  # only checked at the start, when the other contender may hold most of the device
        limit_mm_per_prompt={"image": len(subject.grids), "video": 0},
        # Each round has to do all its work.
        enable_prefix_caching=False,
        mm_processor_cache_gb=0,
        logprobs_mode="raw_logits",
        max_logprobs=-1,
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
    """Where vLLM fuses everything itself, that is the table alone."""
    status = accel.status()
    patches = [p for p in status.patches if p.module.startswith("vllm")]
    if not any(p.state == "applied" and p.name != "vllm_engine" for p in patches):
        raise Unavailable(f"no patch applies ({patches[-1].reason})")
    kernels = ", ".join(sorted({k.op for k in status.kernels if k.calls})) or "none"
    return "; ".join(
        [f"kernels that ran: {kernels}", *(f"{p.name}: {p.reason}" for p in patches if p.state == "skipped")]
    )
