"""What the ranks run. Each job is done on stock's floats without accel, and then on bytes."""

import contextlib
from dataclasses import dataclass

from pixels.forms import both_forms
from ranks.jobs import SharedSequence

import accel
from helpers import fallbacks


@dataclass(frozen=True)
class SharedPixels(SharedSequence):
    as_bytes: bool = True

    def batch(self, index):
        return both_forms(super().batch(index))[self.as_bytes]


def verl_step(checkpoint, engine):
    from trainers import verl_cases

    from accel._models import tiny_inputs
    from accel.benchmarks.suites.trainers import _verl_actor as actor

    built, image = verl_cases.new_engine(checkpoint, {}, engine), tiny_inputs.generated_image().resize((24, 16))

    def step():
        batch = actor.rollout(built, image, "What is it?", verl_cases.ANSWERS)
        return verl_cases.step(built, batch), batch["multi_modal_inputs"][0]["pixel_values"].dtype

    stock, _ = step()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(accel.unpatch_all)
        accel.patch_all(uint8_pixels=True, fused_loss=True, compact=True)
        return stock, *step(), fallbacks("uint8_pixels")
