"""What a run is to measure: the command's options, and the usual sizes for its device."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

from accel._api import _machine as machine
from accel._models._released import RELEASED, resized
from accel.benchmarks.runner.subject import Subject, buildable, describe

T = TypeVar("T")


class BenchmarkPlan:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = machine.choose_device(options.device)
        self.usual_model = self.by_device(cpu="Qwen3-VL-2B", accelerator="Qwen3-VL-8B")
        self.dtype = machine.DTYPES.get(options.dtype, self.by_device(cpu=torch.float32, accelerator=torch.bfloat16))

    def by_device(self, *, cpu: T, accelerator: T) -> T:
        return cpu if self.device.type == "cpu" else accelerator

    def subjects(
        self, counted: bool = False, usual: str = "", usual_lengths: Sequence[int] = (), usual_layers: int = 0
    ) -> list[Subject]:
        """A model that the user names is whole unless they cut it. Counts are an accelerator's, and cost no memory."""
        options = self.options
        name = options.model or usual or self.usual_model
        whole = describe(name)
        layers, vocab_size = options.layers, options.vocab
        if not (options.model or counted):
            layers = layers or usual_layers or self.by_device(cpu=1, accelerator=4)
            vocab_size = vocab_size or self.by_device(cpu=8192, accelerator=None)
        blocks = min(layers, whole["vision_config"]["depth"]) if layers else None
        description = buildable(name, resized(whole, layers=layers, blocks=blocks, vocab=vocab_size))
        label = next((known for known, released in RELEASED.items() if released is whole), Path(name).absolute().name)
        dtype = machine.DTYPES.get(options.dtype, torch.bfloat16 if counted else self.dtype)
        lengths = options.tokens or usual_lengths or [self.by_device(cpu=64, accelerator=4096)]
        # An image, its markers and some text need 16 tokens; shorter lengths are for the ops.
        return [Subject.of(label, description, n, dtype) for n in dict.fromkeys(max(16, tokens) for tokens in lengths)]
