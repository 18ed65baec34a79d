"""verl's FSDP actor, training all the weights."""

import os
import sys

from torch import distributed

from accel._support._runtime import require
from accel.benchmarks.suites.trainers import _verl_actor as actor
from accel.benchmarks.suites.trainers._workload import ROWS, Workload

PACKAGE = "verl"


def grpo(workload: Workload) -> list[float]:
    """A step is the old log-probs and the update, of answers that are given. The norm of the gradient is compared."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", (workload.folder / "store").as_uri(), rank=0, world_size=1)
    engine = actor.new_engine(workload.checkpoint, {"enable_gradient_checkpointing": False}, {})
    loss_function, norms = actor.ppo_loss(), []
    for first in range(0, ROWS * workload.steps, ROWS):
        group = workload.samples[first : first + ROWS]
        image = require("PIL.Image").open(group[0].image)
        batch = actor.rollout(engine, image, group[0].question, [sample.chosen for sample in group])
        batch = actor.with_advantages(batch, actor.old_logprobs(engine, batch)["log_probs"])
        with engine.train_mode():
            norms.append(engine.train_batch(batch, loss_function)["metrics"]["grad_norm"])
        workload.end_step()
    distributed.destroy_process_group()
    return norms


JOBS = {"verl GRPO": grpo}
