"""Convert the expert weights of an MoE checkpoint to another layout."""

import argparse
import signal
import sys
from pathlib import Path

from accel._cli import checkpoint_files, expert_layouts
from accel._cli.checkpoint_files import Checkpoint
from accel._cli.expert_layouts import IN_OUT, NOTE, OUT_IN, PER_EXPERT, Experts
from accel._models._families import find_family
from accel._support._log import Unavailable
from accel._support._text import counted, printable

DESCRIPTION = f"""Convert the expert weights of a mixture-of-experts (MoE) checkpoint to another layout, and write the
result as a new checkpoint. The values of the weights do not change.

In the {PER_EXPERT} layout, every expert has its own tensors. In the two stacked layouts, one tensor holds a projection
of all the experts of a layer. Its shape is [experts, inputs, outputs] in {IN_OUT}, and [experts, outputs, inputs] in
{OUT_IN}.

transformers needs a stacked layout for Qwen3-VL-MoE. It loads a {PER_EXPERT} checkpoint of that model with random
experts, and raises no error."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=_path, metavar="SRC", help="Read this checkpoint folder or safetensors file. It is not changed.")
    add("destination", type=_path, metavar="DST", help="Write this folder or file. It must not exist yet.")
    add(
        "--to",
        type=str.lower,
        choices=[PER_EXPERT, "stacked", IN_OUT, OUT_IN],
        help='Write this layout. "stacked" picks the stacked layout that the weights had before, or else the usual one '
        f"for the model (default: stacked if SRC is {PER_EXPERT}, and {PER_EXPERT} if SRC is stacked).",
    )
    add(
        "--from",
        type=str.lower,
        choices=[IN_OUT, OUT_IN],
        dest="orientation",
        help="Read the stacked tensors of SRC in this layout. This is needed only if their matrices are square "
        "(default: infer the layout from the shapes).",
    )


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def run(options: argparse.Namespace) -> int:
    source = Checkpoint(options.source)
    layers = expert_layouts.find(source, options.orientation)
    found = sorted({layer.layout for layer in layers})
    if options.orientation and found == [PER_EXPERT]:
        raise Unavailable(f"--from is for stacked experts, but the experts of {source.path} are {PER_EXPERT}")
    layout = _target(options.to, found, source, layers)
    if found == [layout]:
        raise Unavailable(f"the experts of {source.path} are {layout} already, so there is nothing to convert")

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
    print(f"Converted the experts of {counted(len(layers), 'layer')} from {' and '.join(found)} to {layout}.")
    print(f"Wrote {written}.")
    if caution := _caution(layout, source, layers):
        print(f"Note: {caution}")
    return 0


def _say(progress: str) -> None:
    print(printable(progress), file=sys.stderr)


def _target(wanted: str | None, found: list[str], source: Checkpoint, layers: list[Experts]) -> str:
    if not wanted and len(found) > 1:
        examples = " and ".join(next(f"{x.prefix}* is {kind}" for x in layers if x.layout == kind) for kind in found)
        raise Unavailable(f"the layers have different layouts: {examples}. Choose one for all with --to")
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
            return (
                "there is no config.json, so the model is unknown. "
                f"Qwen3-VL-MoE is released in the {IN_OUT} layout, and the other MoE models need {OUT_IN}."
            )
        return (
            f"transformers 4.57 loads this model only in the {PER_EXPERT} layout. transformers 5 also loads {OUT_IN}."
        )
    if layout == PER_EXPERT:
        return "transformers would load the new checkpoint with random experts. Qwen3-VL-MoE needs a stacked layout."
    if layout == OUT_IN:
        return f"this layout needs transformers 5.3 or later. For transformers 4.57 or vLLM, pass --to {IN_OUT}."
    if any(layer.has_a_square_stack for layer in layers):
        return (
            "some expert matrices are square, so transformers 5 would load them transposed and raise no error. "
            f"For transformers 5, pass --to {OUT_IN}."
        )
    return None
