"""The jobs that people have, each timed beside stock: generating for a batch, a chat, a GRPO group and a LoRA step."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

import accel
from accel._api._patch_all import restore_stock
from accel._dispatch._accuracy import full_fp32, relative_error
from accel._support._runtime import require, synchronize
from accel.benchmarks.runner.memory import host_bytes, peak_memory
from accel.benchmarks.suites.jobs.chats import Assistant, message

T = TypeVar("T")
ROWS = 4
JOBS = 4
_ANSWERS = ["A fractal.", "Gold on navy blue.", "It is a black beetle.", "The Mandelbrot set."]
_IN_A_CHAT = (256, 192)  # the image's size, since stock encodes it ten times
_MOST_ROUNDS, _SECONDS_OF_TIMING = 5, 2
Prepare = Callable[[list[str], str], Any]  # a batch, from what follows the prompt in each row and the side to pad


@dataclass(frozen=True)
class Job:
    name: str
    options: dict[str, Any]
    compared: str
    """What `run` returns."""
    run: Callable[[int], Tensor]
    """On so many rows, or for so many turns."""


@dataclass(frozen=True)
class Side:
    seconds: float
    peak_bytes: float | None
    result: Tensor


def jobs(model: Any, prepare: Prepare, chat: Callable[[int], Tensor], new_tokens: int) -> Iterator[Job]:
    """LoRA comes last, so the adapters never have to come off."""
    yield Job(
        f"generate {new_tokens} tokens, batch size {ROWS}", {}, "logits", partial(_generate, model, prepare, new_tokens)
    )
    yield Job(f"chat of {ROWS} turns with images", {"reuse": True}, "logits", chat)
    model.train().model.visual.requires_grad_(False)
    options = {"fused_loss": True, "compact": True}
    yield Job(f"GRPO step on {ROWS} answers", options, "gradients", partial(_step, model, prepare))
    peft = require("peft")
    targets = r".*language_model.*_proj"
    config = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).train()
    yield Job("LoRA step with dropout", {"fused_loss": True}, "gradients", lambda _: _step(adapted, prepare, 1))


def _generate(model: Any, prepare: Prepare, new_tokens: int, rows: int) -> Tensor:
    batch = prepare(_ANSWERS[:rows], "left")
    # The same tokens on both sides, since in half precision a tie would part them.
    forced = torch.arange(rows, device=model.device)[:, None]
    output = model.generate(
        **batch,
        max_new_tokens=new_tokens if rows == ROWS else min(new_tokens, 3),
        do_sample=False,
        logits_processor=[lambda ids, scores: scores.scatter(1, (forced + ids.shape[1]) % 256, torch.inf)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


def chat(model: Any, processor: Any, image: Any, prompt: str, new_tokens: int, turns: int) -> Tensor:
    """Each turn shows the image at another angle, and has a short answer. No run finds what an earlier one kept."""
    accel.reuse.clear()
    assistant = Assistant(model, processor, max(1, new_tokens // turns) if turns == ROWS else min(new_tokens, 3))
    assistant.converse(message("system", prompt), [image.resize(_IN_A_CHAT).rotate(10 * turn) for turn in range(turns)])
    return torch.cat(assistant.logits)


def _step(model: Any, prepare: Prepare, rows: int) -> Tensor:
    """The answers alone are scored. Returns the gradients of the first layer, which all else has a part in."""
    batch, prompt = prepare(_ANSWERS[:rows], "right"), prepare([""], "right")["input_ids"].shape[1]
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    labels[:, :prompt] = -100
    torch.manual_seed(0)
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    trained = [p for p in model.model.get_decoder().layers[0].self_attn.parameters() if p.requires_grad]
    gradients = torch.cat([p.grad.flatten().float() for p in trained])
    model.zero_grad()
    return gradients


def alternate(
    run: Callable[[], T], options: dict[str, Any], device: torch.device, dtype: torch.dtype, seconds: float
) -> tuple[list[tuple[T, T]], tuple[T, T]]:
    """Stock and patched, in turn. Returns the rounds with the user's settings, and one to compare, without TF32."""

    def both() -> tuple[T, T]:
        restore_stock()  # which keeps the status of the runs so far
        stock = run()
        accel.patch_all(**options)
        return stock, run()

    start, rounds = time.perf_counter(), [both()]
    while len(rounds) < _MOST_ROUNDS and time.perf_counter() - start < seconds:
        rounds.append(both())
    with full_fp32(device) as was_narrower:
        return rounds, both() if was_narrower and dtype == torch.float32 else rounds[0]


def measure(job: Job, device: torch.device, dtype: torch.dtype) -> tuple[Side, Side]:
    accel.patch_all(**job.options)
    job.run(2)  # builds and checks the kernels
    rounds, compared = alternate(partial(_once, job, device), job.options, device, dtype, _SECONDS_OF_TIMING)
    stock, patched = (
        Side(statistics.median(each.seconds for each in timed), timed[-1].peak_bytes, side.result)
        for side, *timed in zip(compared, *rounds, strict=True)
    )
    return stock, patched


def _once(job: Job, device: torch.device) -> Side:
    if device.type == "cpu":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # or what one run freed would hide the next one's peak
    before = host_bytes("VmRSS") if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device)
    with peak_memory(device, 0) as memory:
        start = time.perf_counter()
        result = job.run(ROWS)
        synchronize(device)
        seconds = time.perf_counter() - start
    return Side(seconds, memory["peak_bytes"] - before if memory else None, result.cpu())


def row(job: Job, stock: Side, patched: Side) -> tuple[list[str], float]:
    """For the table, and the difference between the two results."""
    difference = relative_error(patched.result, stock.result)
    times = [f"{side.seconds:.2f} s" for side in (stock, patched)]
    peaks = " -> ".join(f"{side.peak_bytes / 1e6:.0f}" for side in (stock, patched) if side.peak_bytes is not None)
    cells = [job.name, *times, f"{stock.seconds / patched.seconds:.2f}x", f"{peaks} MB" if peaks else "unknown"]
    return [*cells, f"{difference:.1e} in {job.compared}", ", ".join(job.options) or "none"], difference
