"""Compare the speed and the results of a model with and without accel."""

import argparse
import statistics
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import accel
from accel._api import _machine as machine
from accel._api._summary import summary
from accel._cli import demo_inputs, demo_jobs
from accel._dispatch._accuracy import relative_error
from accel._models import tiny_inputs
from accel._models._generation import Generation, timed_generation
from accel._support._log import Unavailable, describe
from accel._support._text import counted, printable, table

DESCRIPTION = """Run a Qwen3-VL model with and without accel, and compare the speed and the results.

By default, the demo builds a small model with random weights, so it downloads nothing. It times four jobs: generation
for a batch, a chat with images, a GRPO training step and a LoRA training step. With --model, it loads your checkpoint
instead, asks one question about an image, and prints the answer.

The command exits with status 1 if a result in fp32 differs from the result without accel by more than 1e-4."""

_SECONDS_OF_TIMING = 8
_MOST_DIFFERENCE = 1e-4  # in fp32
_NOT_TIMED = "This device is only a stand-in for a real card, so no times are shown."
_LEGEND = """"Peak memory" is what the job needs on top of the weights, first with stock and then with accel.
"Difference" is the relative L2 distance between the two results."""
_NEXT = """To use accel in your own code, call accel.patch_all() and turn on the options in the last column, as in
accel.patch_all(reuse=True). Speed-ups will be different for a full-size model. `accel bench` measures models of any
size."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="Load this Qwen3-VL checkpoint from a folder or from the Hugging Face Hub "
        "(default: build a small model with random weights).",
    )
    add("--image", metavar="FILE", help="Show this image to the model (default: a generated picture).")
    add(
        "--prompt",
        metavar="TEXT",
        default="Describe this picture.",
        help='Send this text with the image (default: "%(default)s").',
    )
    add(
        "--device",
        help="Run on this device, such as cpu, cuda:1 or npu (default: the first GPU or NPU, or else the CPU).",
    )
    add(
        "--dtype",
        type=str.lower,
        choices=machine.DTYPES,
        help="Run the model in this dtype (default: the dtype of the checkpoint, or fp32 for random weights).",
    )
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="Generate at most N tokens for an answer (default: 128, or 32 for random weights on a CPU).",
    )


def run(options: argparse.Namespace) -> int:
    if options.max_new_tokens is not None and options.max_new_tokens < 1:
        raise Unavailable("--max-new-tokens must be at least 1")
    device, image = machine.choose_device(options.device), demo_inputs.picture(options.image)
    new_tokens = options.max_new_tokens or _usual_new_tokens(device, random_weights=not options.model)
    model, processor = _load(options.model, machine.DTYPES.get(options.dtype))
    prepare = partial(_prepare, processor, image, options.prompt, device)
    inputs = prepare([""], "left")
    model.to(device)
    print(f"Device: {device} ({machine.device_name(device)}), in {machine.dtype_name(model.dtype)}")
    print(f"Input:  a {image.width} x {image.height} image and a prompt, {inputs.input_ids.numel()} tokens in all\n")
    work = "answers the prompt" if options.model else f"runs {demo_jobs.JOBS} jobs"
    print(f'The model {work} without accel ("stock") and with accel. This can take a few minutes.', flush=True)
    if options.model:
        differences = {"the logits of the first token": _answer(model, processor, inputs, new_tokens)}
    else:
        chat = partial(demo_jobs.chat, model, processor, image, options.prompt, new_tokens)
        differences = _show_jobs(model, demo_jobs.jobs(model, prepare, chat, new_tokens))
    is_checked = model.dtype == torch.float32  # in 16 bits, stock differs from itself by more at another batch size
    wrong = {what: each for what, each in differences.items() if is_checked and not each <= _MOST_DIFFERENCE}
    for what, difference in wrong.items():
        message = f"{what} differ from stock by {difference:.1e}, and the limit in fp32 is {_MOST_DIFFERENCE:.0e}"
        print(f"accel: {message}. Run `accel check` to test each kernel.", file=sys.stderr)
    if not (wrong or options.model):
        agreed = f"accel gave the same results as stock: every difference is within {_MOST_DIFFERENCE:.0e}."
        unchecked = "The differences were not checked against a limit, since rounding in 16 bits makes them large."
        print("", agreed if is_checked else unchecked, textwrap.fill(_NEXT, 110), sep="\n")
    return int(bool(wrong))


def _usual_new_tokens(device: torch.device, random_weights: bool) -> int:
    if machine.is_stand_in(device):
        return 12  # just enough to replay a graph
    # An accelerator captures a graph in each call, which only a whole answer repays.
    return 32 if device.type == "cpu" and random_weights else 128


def _show_jobs(model: Any, jobs: Iterable[demo_jobs.Job]) -> dict[str, float]:
    """Returns the differences from stock, by what was compared."""
    rows, differences = [["job", "stock", "accel", "speed-up", "peak memory", "difference", "options"]], {}
    for job in jobs:
        print(f"[{len(rows)}/{demo_jobs.JOBS}] {job.name} ...", flush=True)
        row, difference = demo_jobs.row(job, *demo_jobs.measure(job, model.device, model.dtype))
        rows.append(row)
        differences[f'the {job.compared} of "{job.name}"'] = difference
    title = "Results, measured on this device"
    if machine.is_stand_in(model.device):
        title, rows = _NOT_TIMED, [[name, *others] for name, _, _, _, *others in rows]
    print("", _what_ran(model.device), "", table(title, rows), "", _LEGEND, sep="\n")
    return differences


def _answer(model: Any, processor: Any, inputs: Any, new_tokens: int) -> float:
    """Returns the difference from stock."""
    warm_up, run = (partial(timed_generation, model, inputs, tokens) for tokens in (2, new_tokens))
    demo_jobs.alternate(warm_up, {}, model.device, model.dtype, seconds=0)  # builds and checks the kernels
    rounds, (stock, patched) = demo_jobs.alternate(run, {}, model.device, model.dtype, _SECONDS_OF_TIMING)
    difference = relative_error(patched.logits[0], stock.logits[0])
    speed = _NOT_TIMED if machine.is_stand_in(model.device) else _speed(rounds)
    print(f"\n{_what_ran(model.device)}", _agreement(difference, stock, patched), speed, sep="\n\n")
    print(
        "\nAnswer, generated with accel",
        printable(processor.decode(patched.tokens, skip_special_tokens=True), keep="\n\t"),
        sep="\n",
    )
    return difference


def _load(name: str | None, dtype: torch.dtype | None) -> tuple[Any, Any]:
    if name:
        print(f"Model:  {printable(name)}", flush=True)
        return demo_inputs.checkpoint(name, dtype)
    print(
        "Model:  Qwen3-VL-2B, cut down to 2 text layers, 2 vision blocks and a tiny vocabulary.\n"
        "        It has RANDOM weights, so no answers are shown. Pass --model to try a real checkpoint.",
        flush=True,
    )
    return demo_inputs.random_model().to(dtype or torch.float32), tiny_inputs.byte_level_processor()


def _prepare(processor: Any, image: Any, prompt: str, device: torch.device, answers: list[str], side: str) -> Any:
    """A row for each answer, which follows the prompt."""
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    try:
        start = processor.apply_chat_template(messages, add_generation_prompt=True)
        texts, padding = [start + answer for answer in answers], {"padding": len(answers) > 1, "padding_side": side}
        inputs = processor(text=texts, images=[image] * len(texts), return_tensors="pt", **padding)
    except Exception as error:
        raise Unavailable(f"the model's processor cannot handle this image or prompt: {describe(error)}") from error
    return inputs.to(device)


def _what_ran(device: torch.device) -> str:
    status = replace(accel.status(), advice="")
    if machine.is_stand_in(device):
        status = replace(status, decoding=replace(status.decoding, capture_seconds=0))
    return "\n  ".join(["What accel did (accel.status() reports this in your own code)", *summary(status)])


def _agreement(difference: float, stock: Generation, patched: Generation) -> str:
    pairs = enumerate(zip(stock.tokens, patched.tokens, strict=False))
    same = next((index for index, (a, b) in pairs if a != b), None)
    tokens = (
        f"all {len(stock.tokens)} are the same"
        if same is None
        else f"the first {same} are the same, and the next one differs"
    )
    return table(
        "Agreement with stock",
        [
            ("logits of the first token", f"differ by {difference:.1e} (relative L2 distance)"),
            ("greedy tokens", tokens),
        ],
    )


def _speed(rounds: list[tuple[Generation, Generation]]) -> str:
    rows = [("", "stock", "accel", "speed-up")]
    for name, field in [("prefill", "prefill_seconds"), ("each new token", "seconds_per_token")]:
        stock, patched = (statistics.median(getattr(pair[side], field) for pair in rounds) for side in (0, 1))
        if stock and patched:
            rows.append((name, f"{stock * 1e3:.1f} ms", f"{patched * 1e3:.1f} ms", f"{stock / patched:.2f}x"))
    return table(f"Speed, measured on this device (median of {counted(len(rounds), 'run')} each)", rows)
