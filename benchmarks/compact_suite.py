"""Training steps under `compact=True`: on a group of answers, on a padded batch, and where nothing can be saved."""

import functools
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._support._runtime import synchronize
from accel.benchmarks import peers
from accel.benchmarks.compact_batches import GROUP, Shapes, batch_of
from accel.benchmarks.evidence import accel_at_work, compaction
from accel.benchmarks.memory import peak_memory
from accel.benchmarks.race import Case, Turn, sample
from accel.benchmarks.residence import Resident
from accel.benchmarks.subject import Subject

_UNIQUE = "nothing to save"
STEPS = {f"group of {GROUP}": Shapes.group, "padded batch": Shapes.mixed, _UNIQUE: Shapes.unique}


def cases(subject: Subject, answer: int, device: torch.device) -> list[Case]:
    """The subject's tokens are those of a prompt."""
    return [StepCase(name, Shapes(subject, answer), device) for name in STEPS]


@dataclass(frozen=True)
class StepCase:
    name: str
    shapes: Shapes
    device: torch.device
    suite = "compact"

    @property
    def checkpointing(self) -> bool:
        """Without it, stock's step of a whole 8B does not fit in 80 GB."""
        return self.device.type != "cpu"

    @property
    def size(self) -> str:
        return self.shapes.size + (", with checkpointing" if self.checkpointing else "")

    @property
    def contenders(self) -> list[str]:
        return ["stock", "liger-tuned", "accel-fused", "accel-compact"]

    def warm_up(self, contender: str) -> Turn:
        resident, batch = _prepared(self, contender)
        with resident.resident(), accel_at_work(contender) as evidence:
            with compaction(contender, expected=self.name != _UNIQUE) as shares:
                loss = _step(resident, batch)
            body = resident.model.model
            # Early in the text model and in the tower, so that they have come through the whole backward.
            firsts = body.language_model.layers[0].self_attn.v_proj, body.visual.blocks[0].attn.proj
            answers = sample(loss, *(layer.weight.grad for layer in firsts))
        return Turn(None, shares, evidence.note, answers)

    def turn(self, contender: str) -> Turn:
        resident, batch = _prepared(self, contender)
        with resident.resident():
            if self.device.type != "cpu":
                _step(resident, batch)  # refills the allocator's pool
                resident.model.zero_grad()
            with peak_memory(self.device, resident.idle_bytes) as metrics:
                synchronize(self.device)
                start = time.perf_counter()
                _step(resident, batch)
                synchronize(self.device)
                seconds = time.perf_counter() - start
        return Turn(seconds, metrics)


def _step(resident: Resident, batch: dict[str, Tensor]) -> Tensor:
    """The head starts at the first answer, as a trainer has it."""
    options = peers.LIGER_TUNED if resident.contender == "liger-tuned" else {}
    loss: Tensor = resident.model(**batch, logits_to_keep=batch["labels"].shape[1], use_cache=False, **options).loss
    loss.backward()
    return loss.detach()


_resident = functools.cache(Resident)


def _prepared(case: StepCase, contender: str) -> tuple[Resident, dict[str, Tensor]]:
    resident = _resident(case.shapes.subject, contender, case.device)
    model = resident.model.train()
    if case.checkpointing and not model.is_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = batch_of(STEPS[case.name](case.shapes), model.config)
    return resident, {name: tensor.to(case.device) for name, tensor in batch.items()}
