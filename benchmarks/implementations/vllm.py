"""vLLM's engine with made-up weights. It is a peer of `generate`, and what the vllm suite measures."""

import functools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from accel._models import tiny_inputs, tiny_model
from accel._models._building import new_config
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import Implementation, Turn
from accel.benchmarks.runner.implementation import needs
from accel.benchmarks.runner.subject import Subject, fill
from accel.benchmarks.suites.generate.steps import WARM_UP_TOKENS, GenerateCase


def _warm_up(case: GenerateCase) -> Turn:
    _generate(case, min(WARM_UP_TOKENS, case.new_tokens))
    return Turn(None, case.work, "its results were not checked, since vLLM stores its weights differently")


def _generate(case: GenerateCase, new_tokens: int) -> Turn:
    """The first token is the last row's, and a step's seconds are taken from then on."""
    llm = engine(case.subject, case.device, True, STOCK, case.most_rows, case.new_tokens)
    options = require("vllm").SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    prompts = [prompt(case.subject, tokens) for tokens in case.subject.row_lengths(case.rows)]
    start = time.monotonic()  # the engine's clock
    outputs = llm.generate(prompts, options, use_tqdm=False)
    end = time.monotonic()
    prefill_end = max(output.metrics.first_token_ts for output in outputs)
    return Turn((end - prefill_end) / (new_tokens - 1), {"first_token_seconds": prefill_end - start})


@functools.cache
def prompt(subject: Subject, tokens: int) -> dict[str, Any]:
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
    subject: Subject, device: torch.device, compiled: bool, implementation: Implementation, rows: int, new_tokens: int
) -> Any:
    # In this process, on loopback, and with no report to anyone.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    implementation.patch_process(subject.description["model_type"])
    if not implementation.is_accel:
        os.environ["ACCEL_DISABLE"] = "1"  # or ACCEL_VLLM would patch stock too
    platform = require("vllm.platforms").current_platform
    if platform.device_type != device.type or device.index:
        usable = f"only the first {platform.device_type} device" if platform.device_type else "none of the devices here"
        raise Unavailable(f"this build of vLLM can use {usable}")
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
        gpu_memory_utilization=0.1,  # only checked at the start, when another engine may hold most of the device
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


VLLM = Implementation(
    "vllm",
    "#f0e442",
    help="The vLLM engine, compiled and without accel.",
    joins=lambda suite, case: type(case) is GenerateCase,
    why_absent=needs("vllm"),
    is_traceable=False,
    warm_up=_warm_up,
    turn=lambda case: _generate(case, case.new_tokens),
)
