"""Which rows meet in a micro-batch, on a rank and in an optimiser step. `compact` shares a prompt only among those.

ms-swift needs no patch: it cuts a rank's rows in the order in which they were sampled.
"""

from accel.patches.trainers.groups import trl, verl_engine, verl_steps, verl_trainer

PATCHES = [*trl.PATCHES, *verl_engine.PATCHES, *verl_trainer.PATCHES, *verl_steps.PATCHES]
