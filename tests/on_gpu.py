"""Runs all that needs a GPU in under ten minutes, the most telling first. Exits with 1 unless every step succeeds.

Each step writes its log and its results as it goes, and is interrupted when its time is up. The times are estimates
for an H100 with 16 cores. It needs the `bench` extra, pytest, pytest-xdist and hypothesis, and takes Liger-Kernel and
bitsandbytes if they are there.

With --rehearse it needs no GPU. The same steps run on the CUDA rig, one after another and without time limits, to show
that each can run to its end. The benchmarks then have two layers, and compute no values.
"""

import argparse
import datetime
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from rigs import cuda_device

TESTS = Path(__file__).absolute().parent
LIMIT = 570  # seconds, for the whole run
GRACE = 5  # seconds, for an interrupted command to save its work
GPU_TESTS = "cuda and not test_cuda_compiled and not test_cuda_launch"
HAS_A_GPU = "import torch; exit(not torch.cuda.device_count())"
IN_A_REHEARSAL = ["--layers=2", "--new-tokens=16", "--rounds=1", "--time-limit=3600"]
NOTHING_TO_RUN = ("is not installed", "it has no such op")  # of a peer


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

    # One round has 127 steps. The limit is for stock, should cuDNN be slow to plan for each length of the cache.
    # Each of these stages has time for stock to use it up at both batch sizes.
    generate = "generate --tokens 1024 --rows 1,8 --new-tokens 128 --rounds 1 --time-limit 14"
    generate += " --baselines stock-no-cudnn,accel,accel-no-graph"
    # The aim for accel-drafts is 300 tokens a second.
    drafts = "generate --model 8B --cases arranged --tokens 1024 --rounds 1 --time-limit 14"
    drafts += " --baselines accel,accel-drafts"
    # The aim over stock is 6x.
    rollout = "generate --model 2B --cases rollout --tokens 1024 --rounds 1 --time-limit 30"
    rollout += " --baselines stock-no-cudnn,accel,accel-compact"
    qlora = "generate --model 2B --cases qlora --tokens 1024 --rows 8 --new-tokens 48 --rounds 1 --baselines accel"
    # Compiling a whole model takes a minute or more, so there is time for one shape of the smallest.
    compiled = "generate --model 2B --cases row --tokens 1024 --rows 1 --rounds 1 --baselines compiled,liger,accel"
    # The aims over stock are 3.5x for the group and 2x for the padded batch.
    compact = "compact --rounds 1 --baselines accel-fused,accel-compact"
    # Short answers, since cuDNN plans for each length of stock's cache. The GRPO step needs TRL and more time.
    jobs = "jobs --model 2B --cases jpeg,agent --new-tokens 8 --rounds 1 --baselines accel,accel-reuse-uint8"
    pytest = [
        "pytest",
        "--quiet",
        "--tb=short",
        "--numprocesses=auto",
        "--maxprocesses=8",
        "--dist=worksteal",
        "-k",
        GPU_TESTS,
    ]
    warm_ups = (
        bench("ops --tokens 1 --rounds 1", scratch / "short"),
        bench("ops --tokens 4096 --rounds 1", scratch / "long"),
        bench("models --model 8B --layers 1 --rounds 1 --baselines compiled", scratch / "models"),
        bench("models --model 8B --layers 2 --rounds 1 --baselines liger-tuned,accel-fused", scratch / "lora"),
        bench(f"{generate} --cases row --layers 1 --new-tokens 16 --baselines accel", scratch / "kernels"),
        bench(f"{drafts} --layers 1 --new-tokens 32 --time-limit 90", scratch / "speculation"),
        bench(f"{rollout} --cases rollout,qlora --rows 8 --layers 1 --time-limit 90", scratch / "rollout"),
        bench(f"{compact} --layers 1", scratch / "compact"),
        bench(f"{jobs} --cases agent --layers 1 --baselines accel-reuse-uint8", scratch / "jobs"),
        bench(compiled, scratch / "generate"),
    )
    # Its last cases are LoRA's, which aim at 1.6x stock and 1.3x Liger, with and without checkpointing.
    models = "models --model 8B --rounds 1 --baselines compiled,liger-tuned,accel,accel-fused"
    return [
        Stage(140, {"check": ["accel", "check"], "tests": pytest}, warm_ups),
        Stage(195, {"generate-8b": bench(f"{generate} --model 8B --cases row", folder / "generate-8b")}),
        Stage(225, {"speculation": bench(drafts, folder / "speculation")}),
        Stage(285, {"rollout": bench(rollout, folder / "rollout")}),
        Stage(
            335, {"generate-2b": bench(f"{generate} --model 2B --cases row,answer,sampling", folder / "generate-2b")}
        ),
        Stage(355, {"qlora": bench(qlora, folder / "qlora")}),
        Stage(390, {"jobs": bench(jobs, folder / "jobs")}),
        Stage(425, {"compact": bench(f"{compact} --model 8B", folder / "compact")}),
        Stage(515, {"models": bench(models, folder / "models")}),
        Stage(540, {"ops": bench("ops --rounds 1", folder / "ops")}),
        Stage(LIMIT, {"generate-compiled": bench(compiled, folder / "generate-compiled")}),
    ]


def start(arguments, log, **variables):
    variables = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"} | variables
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


def rehearse(plan, folder, chosen):
    """Whether every chosen step succeeded, with figures in every row of its results."""
    succeeded = True
    for name, arguments in steps_of(plan).items():
        if chosen and name not in chosen:
            continue
        variables, is_benchmark = cuda_device.environment(), arguments[1] == "bench"
        if is_benchmark:
            arguments, variables["RIG_DRY"] = [*arguments, *IN_A_REHEARSAL], "1"
        status = start(arguments, folder / f"{name}.log", **variables).wait()
        failures = [f"status {status}"] if status else failed_rows(folder / f"{name}.json") if is_benchmark else []
        print(f"{name}: {'FAILED with ' + '; '.join(failures) if failures else 'ok'} ({folder / name}.log)", flush=True)
        succeeded &= not failures
    return succeeded


def steps_of(plan):
    return {name: arguments for stage in plan for name, arguments in stage.steps.items()}


def failed_rows(results):
    """`accel bench` reports them, and exits with 0."""
    rows = json.loads(results.read_text())["rows"]
    failed = [row for row in rows if row["failure"] and not row["failure"].endswith(NOTHING_TO_RUN)]
    return [f"{row['case']}, {row['rival']}: {row['failure']}" for row in failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    fresh = Path("accel-results", f"gpu-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    parser.add_argument("--out", type=Path, default=fresh, help="a folder (default: a new one in accel-results/)")
    parser.add_argument("--rehearse", action="store_true", help="on the CUDA rig")
    parser.add_argument("steps", nargs="*", help="the steps to rehearse (default: all)")
    options = parser.parse_args()
    folder = options.out.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        plan = stages(folder, Path(scratch))
        if options.steps and not (options.rehearse and steps_of(plan).keys() >= set(options.steps)):
            parser.error(f"steps are for --rehearse, and are {', '.join(steps_of(plan))}")
        if not options.rehearse and subprocess.call([sys.executable, "-c", HAS_A_GPU]):
            parser.error("PyTorch sees no GPU here. --rehearse needs none")
        folder.mkdir(parents=True, exist_ok=True)
        succeeded = rehearse(plan, folder, options.steps) if options.rehearse else run(plan, folder, Path(scratch))
        return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
