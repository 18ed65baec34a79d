"""One step of TRL's GRPO, with LoRA on the text layers and a reference."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel._models import tiny_model
from accel._splicing._patching import is_installed
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner import Implementation, Turn
from accel.benchmarks.runner.resident_model import ResidentModel
from accel.benchmarks.suites.jobs.case import Job, JobCase
from accel.benchmarks.suites.jobs.inputs import described, processor_for

ANSWERS = 8  # TRL's default for a group, and for a micro-batch


@dataclass(frozen=True)
class GrpoCase(JobCase):
    """A trainer changes its model for good, so each run has a new one of both."""

    only_generates = False

    @property
    def size(self) -> str:
        images = described(self.pictures, self.subject)
        return self.subject.size_with(f"{images}; {ANSWERS} answers of {self.new_tokens} tokens to each; LoRA")

    def shortened(self) -> JobCase:
        return replace(self, pictures=replace(self.pictures, count=1))

    def warm_up(self, implementation: Implementation) -> Turn:
        if not is_installed("trl"):
            raise Unavailable("trl is not installed")
        return super().warm_up(implementation)

    @contextlib.contextmanager
    def set_up(self, implementation: Implementation, checked: bool = False) -> Iterator[Job]:
        resident = ResidentModel(self.subject, implementation, self.device)
        sampled: list[list[float]] = []

        def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
            sampled.extend(list(map(float, ids)) for ids in completion_ids)
            return [sum(ids) / len(ids) for ids in completion_ids]

        def outcome() -> Turn:
            logged = trainer.state.log_history[0]
            # Other samples would give another gradient, but about the same entropy.
            return Turn(answers=[[logged["entropy"]], *([[logged["grad_norm"]], *sampled] if self.is_exact else [])])

        with (
            self.pictures.on_disk() as paths,
            tempfile.TemporaryDirectory(prefix="accel-") as folder,
            contextlib.redirect_stdout(io.StringIO()),
            resident.on_device(),
        ):
            trainer = self._trainer(resident.model, reward, paths, folder)
            yield Job(resident.model, trainer.train, outcome)

    def _trainer(self, model: Any, reward: Any, paths: list[str], folder: str) -> Any:
        trl, datasets = require("trl"), require("datasets")
        rows = [{"prompt": [{"role": "user", "content": "What is it?"}], "image": path} for path in paths]
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=1,
            gradient_accumulation_steps=len(paths),
            beta=0.04,  # without which there is no reference
            max_completion_length=self.new_tokens,
            # A sampled image token would have no pixels, and the answers are to be of one length.
            generation_kwargs={"suppress_tokens": list(range(tiny_model.PAD, tiny_model.VIDEO + 1))},
            use_cpu=self.device.type == "cpu",
            bf16=self.subject.dtype == torch.bfloat16,
            fp16=self.subject.dtype == torch.float16,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        torch.manual_seed(0)  # for the adapters
        return trl.GRPOTrainer(
            model,
            reward,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
            processing_class=processor_for(self.subject),
            peft_config=require("peft").LoraConfig(r=16, target_modules=r".*language_model.*_proj"),
        )
