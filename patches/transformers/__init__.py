"""The model families of transformers. Each module declares its own patches."""

from accel.patches.transformers import checkpointing, loss, mixed_batches, trusted, watching
from accel.patches.transformers.compact import text
from accel.patches.transformers.generate import loop, sampling
from accel.patches.transformers.layers import (
    attention,
    blocks,
    delta_step,
    experts,
    matmul,
    mlp,
    norms,
    residual,
    rotary,
)
from accel.patches.transformers.mtp import saving, training
from accel.patches.transformers.packing import flash, samples
from accel.patches.transformers.processing import processors
from accel.patches.transformers.reuse import patches as reusing
from accel.patches.transformers.speculation import planning
from accel.patches.transformers.vision import deepstack, grids, pixels, positions, tower

# Advice is given in this order, which is that of the usual gain.
_MODULES = [
    *[checkpointing, watching, blocks, norms, residual, mlp, rotary, attention, tower, grids, positions, deepstack],
    *[matmul, experts, loop, delta_step, sampling, planning, samples, flash, mixed_batches, text, reusing, loss],
    *[processors, pixels, saving, training],
]
PATCHES = [patch for module in _MODULES for patch in module.PATCHES]
trusted.declare()
