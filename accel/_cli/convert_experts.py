"""Rewrite a checkpoint's experts from one tensor each to stacked tensors, or back."""

import argparse
import signal
import sys
from pathlib import Path

from accel._cli import checkpoint_files, expert_layouts
from accel._cli.checkpoint_files import Checkpoint
from accel._cli.expert_layouts import IN_OUT, NOTE, OUT_IN, PER_EXPERT, Experts
from accel._models._families import find_family
from accel._support._log import Unavailable
from accel._support._text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=_path, metavar="SRC", help="a checkpoint's folder, or one safetensors file; it is only read")
    add("destination", type=_path, metavar="DST", help="the folder or file to make, which must not exist")
    layouts = [PER_EXPERT, "stacked", IN_OUT, OUT_IN]
    add("--to", type=str.lower, choices=layouts, help="default: stacked if SRC is per-expert, and the reverse")
    add("--from", type=str.lower, choices=[IN_OUT, OUT_IN], dest="orientation", help="needed if a stack is square")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return Path(text).expanduser()


def run(options: argparse.Namespace) -> int:
    source = Checkpoint(options.source)
    layers = expert_layouts.find(source, options.orientation)
    found = sorted({layer.layout for layer in layers})
    if options.orientation and found == [PER_EXPERT]:
        raise Unavailable(f"--from is for stacked experts, and those of {source.path} are {PER_EXPERT}")
    layout = _target(options.to, found, source, layers)
    if found == [layout]:
        raise Unavailable(f"the experts of {source.path} are {layout} already")

    old = {layer.prefix + name for layer in layers for name in layer.stored}
    weights = {name: weight for name, weight in source.weights.items() if name not in old}
    for layer in layers:
        weights |= layer.as_layout(layout)
    note = {NOTE: found[-1] if layout == PER_EXPERT else layout}
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    try:
        checkpoint_files.write(source, dict(sorted(weights.items())), note, options.destination, _say)
    except KeyboardInterrupt:
        _say("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    written = printable(str(options.destination))
    print(f"Wrote {written}: the experts of {len(layers)} layer(s), from {' and '.join(found)} to {layout}.")
    if caution := _caution(layout, source, layers):
        print(f"Note: {caution}")
    return 0


def _say(progress: str) -> None:
    print(printable(progress), file=sys.stderr)


def _target(wanted: str | None, found: list[str], source: Checkpoint, layers: list[Experts]) -> str:
    if not wanted and len(found) > 1:
        examples = " and ".join(next(f"{x.prefix}* is {kind}" for x in layers if x.layout == kind) for kind in found)
        raise Unavailable(f"the layout is ambiguous: {examples}. Choose one for all with --to")
    wanted = wanted or ("stacked" if found == [PER_EXPERT] else PER_EXPERT)
    if wanted != "stacked":
        return wanted
    for known in (found[-1], source.metadata.get(NOTE)):
        if known in (IN_OUT, OUT_IN):
            return known
    if _is_released_in_out(source) and not any(layer.has_a_square_stack for layer in layers):
        return IN_OUT
    return OUT_IN


def _is_released_in_out(source: Checkpoint) -> bool:
    family = find_family(source.config.get("model_type"))
    return family is not None and family.experts_in_out


def _caution(layout: str, source: Checkpoint, layers: list[Experts]) -> str | None:
    if not _is_released_in_out(source):
        if layout == PER_EXPERT:
            return None
        if not source.config:
            return f"no config.json names the model. Qwen3-VL-MoE is released {IN_OUT}; the others load {OUT_IN}."
        return f"transformers 4.57 loads this model {PER_EXPERT} only, and 5 also loads it {OUT_IN}."
    if layout == PER_EXPERT:
        return "transformers would load this with random experts: it needs Qwen3-VL-MoE's stacked."
    if layout == OUT_IN:
        return f"this is for transformers 5.3 and later. transformers 4.57 and vLLM need --to {IN_OUT}."
    if any(layer.has_a_square_stack for layer in layers):
        return (
            f"a stack is square, so transformers 5 would load this wrongly and raise nothing: it needs --to {OUT_IN}."
        )
    return None
