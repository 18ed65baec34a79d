"""What every trainer is given: a checkpoint, samples with images, and a clock for its steps."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel._models import tiny_inputs, tiny_model
from accel._models._building import new_model
from accel._support._runtime import require
from accel.benchmarks.runner.memory import peak_memory

ROWS = 4  # in a step: four samples, two pairs or one group
NEW_TOKENS = 32  # in each answer of a group
_TEXT = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 32768}
_LAYERS = 4
SIZE = f"{_LAYERS} layers of width {_TEXT['hidden_size']}, vocabulary {_TEXT['vocab_size']}, {ROWS} rows, fp32"


class Sample(NamedTuple):
    image: Path
    question: str
    chosen: str
    rejected: str


class Workload:
    """A job trains `checkpoint` for `steps` steps of `ROWS` rows, and calls `end_step` after each."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = folder, steps
        self.checkpoint = _save_checkpoint(folder / "Qwen3-VL")
        self.samples = [_sample(folder, number) for number in range(ROWS * steps)]
        self.metrics: dict[str, float] = {}
        self._ends: list[float] = []
        self._watching = contextlib.ExitStack()

    def end_step(self) -> None:
        """The first step warms up. Time and memory are those of the others."""
        self._ends.append(time.process_time())
        if len(self._ends) == 1:
            self.metrics = self._watching.enter_context(peak_memory(torch.device("cpu"), idle_bytes=0))
        if len(self._ends) == self.steps:
            self._watching.close()

    @property
    def seconds(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self._ends)]

    def callback(self) -> Any:
        """Calls `end_step` for a trainer that is built on transformers'."""
        callback = require("transformers").TrainerCallback()
        callback.on_step_end = lambda *args, **kwargs: self.end_step()
        return callback

    def arguments(self, pairs: bool = False) -> dict[str, Any]:
        """For `TrainingArguments` and its subclasses."""
        return {
            "output_dir": str(self.folder / "output"),
            "max_steps": self.steps,
            "per_device_train_batch_size": ROWS // 2 if pairs else ROWS,
            "learning_rate": 1e-4,  # enough for a wrong gradient to show in the next loss
            "gradient_checkpointing": False,
            "use_cpu": True,
            "bf16": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
        }

    def train(self, trainer: Any, figure: str = "loss") -> list[float]:
        """Runs such a trainer, and returns what it logged as `figure`."""
        trainer.add_callback(self.callback())
        trainer.train()
        return [entry[figure] for entry in trainer.state.log_history if figure in entry]


Job = Callable[[Workload], list[float]]
"""Returns figures that have to be stock's, such as each step's loss."""


def mean_token(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """A reward that tells a random model's answers apart."""
    return [sum(ids) / len(ids) for ids in completion_ids]


def _save_checkpoint(folder: Path) -> str:
    description = tiny_model.describe(layers=_LAYERS)
    description["text_config"] |= _TEXT
    description["vision_config"]["out_hidden_size"] = _TEXT["hidden_size"]
    torch.manual_seed(0)
    model = new_model(description)
    # A sampled image token would have no pixels, and the answers are to be of one length.
    model.generation_config.suppress_tokens = list(range(tiny_model.PAD, tiny_model.VIDEO + 1))
    model.save_pretrained(folder)
    processor = tiny_inputs.byte_level_processor(description["vision_config"]["patch_size"])
    processor.tokenizer.pad_token = tiny_model.SPECIAL_TOKENS[0]
    processor.save_pretrained(folder)
    return str(folder)


def _sample(folder: Path, number: int) -> Sample:
    """An image of 96 tokens. Each byte of text is a token, so about a fifth of a row is scored."""
    image = folder / f"{number}.png"
    tiny_inputs.generated_image().rotate(7 * number).resize((96, 64)).save(image)
    question = f"Image {number}. Say what it shows, and in which colours."
    return Sample(image, question, "A fractal" + ", gold on navy" * (1 + number % 4), "A cat" + " on a mat" * 3)
