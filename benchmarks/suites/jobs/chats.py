"""Jobs that call `generate` several times, as a script that knows nothing of accel would."""

import contextlib
import itertools
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accel.benchmarks.runner import Implementation, Turn, sample
from accel.benchmarks.suites.jobs.case import Job, JobCase
from accel.benchmarks.suites.jobs.inputs import described, processor_for

Message = dict[str, Any]
_TASK = "You operate a desktop. Turn on dark mode in its settings. After each screenshot, reply with one action."
QUESTIONS = ["What is in this photo?", "How many people are there?", "Is it day or night?", "Read any text in it."]


def message(role: str, text: str = "", image: Any = None) -> Message:
    """`image` is a path, or an image of PIL's."""
    images = [] if image is None else [{"type": "image", "image": image}]
    return {"role": role, "content": images + ([{"type": "text", "text": text}] if text else [])}


@dataclass
class Assistant:
    """Each answer repeats a letter, since random weights write nothing that a tokenizer would read back the same.

    So every implementation computes the same steps, whose logits can be compared. The steering is an argument of
    stock's, because `reuse` keeps less of a call that runs the caller's code between its steps.
    """

    model: Any
    processor: Any
    new_tokens: int
    keeps_logits: bool = True
    logits: list[Tensor] = field(default_factory=list)
    """For each answer, with a row for each token."""
    pixel_bytes: int = 0
    _letters: Iterator[str] = field(default_factory=lambda: itertools.cycle(string.ascii_lowercase))

    def answer(self, messages: list[Message]) -> str:
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(self.model.device)
        if "pixel_values" in inputs:
            self.pixel_bytes += inputs["pixel_values"].nbytes
        bias = [[self.processor.tokenizer.encode(next(self._letters)), 1e4]]
        options = {"max_new_tokens": self.new_tokens, "do_sample": False, "sequence_bias": bias}
        if self.keeps_logits:
            output = self.model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
            self.logits.append(torch.cat(output.logits))
            tokens = output.sequences
        else:
            tokens = self.model.generate(**inputs, **options)
        return str(self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    def converse(self, first: Message, images: Iterable[Any]) -> None:
        """A turn for each image."""
        messages = [first]
        for image in images:
            messages.append(message("user", image=image))
            messages.append(message("assistant", self.answer(messages)))


@dataclass(frozen=True)
class _ChatCase(JobCase):
    @property
    def size(self) -> str:
        images = described(self.pictures, self.subject) if self.pictures.count else "no image"
        return self.subject.size_with(f"{images}; answers of {self.new_tokens} tokens")

    def script(self, assistant: Assistant, paths: list[str]) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def set_up(self, implementation: Implementation, checked: bool = False) -> Iterator[Job]:
        resident = self.resident(implementation)
        assistant = Assistant(resident.model.eval(), processor_for(self.subject), self.new_tokens, checked)
        with self.pictures.on_disk() as paths, resident.on_device():
            yield Job(resident.model, lambda: self.script(assistant, paths), lambda: self._outcome(assistant))

    def _outcome(self, assistant: Assistant) -> Turn:
        greedy = [logits.argmax(-1) for logits in assistant.logits] if self.is_exact else []
        return Turn(metrics={"pixel_bytes": assistant.pixel_bytes}, answers=sample(*assistant.logits, *greedy))


@dataclass(frozen=True)
class AgentCase(_ChatCase):
    def script(self, assistant: Assistant, paths: list[str]) -> None:
        assistant.converse(message("system", _TASK), paths)


@dataclass(frozen=True)
class QuestionsCase(_ChatCase):
    def script(self, assistant: Assistant, paths: list[str]) -> None:
        for question in QUESTIONS:
            assistant.answer([message("user", question, paths[0])])


@dataclass(frozen=True)
class UnrelatedCase(_ChatCase):
    """The calls have only the template's first tokens in common. So `reuse` saves next to nothing."""

    CALLS = 3

    def script(self, assistant: Assistant, paths: list[str]) -> None:
        for question, path in itertools.zip_longest(QUESTIONS[: self.CALLS], paths):
            assistant.answer([message("user", question, path)])
