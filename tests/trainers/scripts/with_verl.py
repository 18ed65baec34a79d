"""verl's FSDP actor on one rank: three steps of GRPO, on answers that are given."""

from pathlib import Path

import tally
import verl  # noqa: F401
from torch import distributed

from accel._models import tiny_inputs
from accel.benchmarks.suites.trainers import _verl_actor as actor


def train():
    engine = actor.new_engine("model", {}, {})
    for step in range(3):
        image = tiny_inputs.generated_image().resize((24, 16 + 8 * step))
        batch = actor.rollout(engine, image, "What is it?", ["Blue", "A fractal", "Gold" * (1 + step)])
        batch = actor.with_advantages(batch, actor.old_logprobs(engine, batch)["log_probs"])
        with engine.train_mode():
            output = engine.train_batch(batch, actor.ppo_loss())
        tally.counts["scored"] += 2 * int(batch["response_mask"].sum())
        yield {"loss": sum(output["loss"]), "grad_norm": output["metrics"]["grad_norm"]}


Path("store").unlink(missing_ok=True)
distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
tally.record("GRPO", train)
distributed.destroy_process_group()
