"""What the ranks of test_verl_reuse.py run."""

from trainers import verl_cases

import accel
from helpers import fallbacks


def stock_and_reusing(checkpoint, **options):
    """Two steps, each of the old log-probs and an update."""
    engine, batch = verl_cases._engine_and_batch(checkpoint, **options)
    stock = verl_cases.step(engine, batch)
    accel.patch_all(reuse=True)
    try:
        steps = [verl_cases.step(engine, batch) for _ in range(2)]
        return stock, steps, accel.status().reuse, fallbacks("reuse")
    finally:
        accel.unpatch_all()
