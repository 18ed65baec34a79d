"""What the training scripts here write down about each job."""

import collections
import json
from pathlib import Path

import accel
from accel._loss._factors import Factors
from accel.plugin import is_checking

counts, results = collections.Counter(), {}
# Plain SGD, since Adam would hide a gradient of the wrong scale.
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
ARGUMENTS |= {"output_dir": "output", "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}


def count_calls(owner, name, counter, amount):
    original = getattr(owner, name)

    def counting(*args, **kwargs):
        counts[counter] += 0 if is_checking() else int(amount(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, name, counting)


def _totals():
    status = accel.status()
    totals = collections.Counter(counts)
    for kernel in status.kernels:
        totals[kernel.op] += kernel.calls
    totals["tokens saved"] = status.compact.padding_tokens + status.compact.shared_tokens
    return totals


def record(job, train):
    """`train` returns the trainer's log history."""
    before = _totals()
    logs = [{k: v for k, v in entry.items() if "time" not in k} for entry in train() if "loss" in entry]
    results[job] = {"logs": logs, "counts": _totals() - before}
    Path("results.json").write_text(json.dumps(results))


def run(job, trainer):
    def train():
        trainer.train()
        return trainer.state.log_history

    record(job, train)


count_calls(Factors, "logits", "accel's rows", lambda factors: factors.hidden.shape[:-1].numel())
