"""Runs all that needs a GPU in under ten minutes, the most telling first. Exits with 1 unless every step succeeds.

Each step writes its log and its results as it goes, and is interrupted when its time is up. The times are estimates
for an H100 with 16 cores. It needs the `bench` extra, pytest, pytest-xdist and hypothesis, and takes Liger-Kernel if
it is there.
"""

import argparse
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

TESTS = Path(__file__).absolute().parent
LIMIT = 570  # seconds, for the whole run
GRACE = 5  # seconds, for an interrupted command to save its work
GPU_TESTS = "cuda and not test_cuda_compiled and not test_cuda_launch"


@dataclass(frozen=True)
class Stage:
    seconds: float
    """The latest that it may end, from the start of the run."""
    steps: dict[str, list[str]]
    """Modules to run, side by side. So one that is timed has a stage to itself."""
    warm_ups: tuple[list[str], ...] = ()
    """Run meanwhile, only to fill the compilers' caches for later stages."""


def stages(folder, scratch):
    def bench(arguments, out):
        return ["accel", "bench", *arguments.split(), "--out", f"{out}.json"]

    # One round has 255 steps. The limit is for stock, should cuDNN be slow to plan for each length of the cache.
    generate = "generate --tokens 1024 --rows 1,8 --rounds 1 --time-limit 25"
    generate += " --baselines stock-no-cudnn,accel,accel-no-graph"
    # Compiling a whole model takes a minute or more, so there is time for one shape of the smallest.
    compiled = "generate --model 2B --tokens 1024 --rows 1 --rounds 1 --baselines compiled,liger,accel"
    # The aims over stock are 3.5x for the group and 2x for the padded batch.
    compact = "compact --rounds 1 --baselines accel-fused,accel-compact"
    pytest = ["pytest", "--quiet", "--tb=short", "--numprocesses=8", "--dist=worksteal", "-k", GPU_TESTS]
    warm_ups = (
        bench("ops --tokens 1 --rounds 1", scratch / "short"),
        bench("ops --tokens 4096 --rounds 1", scratch / "long"),
        bench("models --model 8B --layers 1 --rounds 1 --baselines compiled", scratch / "models"),
        bench("models --model 8B --layers 2 --rounds 1 --baselines liger-tuned,accel-fused", scratch / "lora"),
        bench("generate --layers 1 --tokens 1024 --rows 1,8 --new-tokens 16 --baselines accel", scratch / "kernels"),
        bench(f"{compact} --layers 1", scratch / "compact"),
        bench(compiled, scratch / "generate"),
    )
    # Its last cases are LoRA's, which aim at 1.6x stock and 1.3x Liger, with and without checkpointing.
    models = "models --model 8B --rounds 2 --baselines compiled,liger-tuned,accel,accel-fused"
    return [
        Stage(140, {"check": ["accel", "check"], "tests": pytest}, warm_ups),
        Stage(210, {"generate-8b": bench(f"{generate} --model 8B", folder / "generate-8b")}),
        Stage(255, {"generate-2b": bench(f"{generate} --model 2B", folder / "generate-2b")}),
        Stage(300, {"compact": bench(f"{compact} --model 8B", folder / "compact")}),
        Stage(475, {"models": bench(models, folder / "models")}),
        Stage(523, {"ops": bench("ops --rounds 2", folder / "ops")}),
        Stage(LIMIT, {"generate-compiled": bench(compiled, folder / "generate-compiled")}),
    ]


def start(arguments, log):
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        # Away from the checkout's root, so that an installed accel is the one that runs.
        return subprocess.Popen([sys.executable, "-m", *arguments], cwd=TESTS, env=variables, stdout=file, stderr=file)


def stop(processes):
    for process in processes:
        process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + GRACE
    for process in processes:
        if wait(process, deadline) is None:
            process.kill()
            process.wait()


def wait(process, deadline):
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None


def run(plan, folder, scratch):
    """Whether every step succeeded."""
    began, statuses = time.monotonic(), []
    for stage in plan:
        steps = {name: start(arguments, folder / f"{name}.log") for name, arguments in stage.steps.items()}
        warm_ups = [start(arguments, scratch / f"{i}.log") for i, arguments in enumerate(stage.warm_ups)]
        try:
            for name, process in steps.items():
                statuses.append(status := wait(process, began + stage.seconds))
                verdict = {0: "ok", None: "out of time"}.get(status, f"FAILED with status {status}")
                print(f"{time.monotonic() - began:4.0f} s  {name}: {verdict} ({folder / name}.log)", flush=True)
            for process in warm_ups:
                wait(process, began + stage.seconds)
        finally:
            stop([*steps.values(), *warm_ups])
    return set(statuses) == {0}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    fresh = Path("accel-results", f"gpu-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    parser.add_argument("--out", type=Path, default=fresh, help="a folder (default: a new one in accel-results/)")
    folder = parser.parse_args().out.absolute()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.device_count())"]).returncode:
        parser.error("PyTorch sees no GPU here")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        return int(not run(stages(folder, Path(scratch)), folder, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
