"""Runs the command of a page in docs/guides/ as it stands there, and again without accel."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accel._models import tiny_inputs, tiny_model
from helpers import TESTS

SCRIPTS = TESTS / "trainers/scripts"


def take_results(folder):
    results = json.loads(Path(folder, "results.json").read_text())
    Path(folder, "results.json").unlink()
    return results


def stock_and_patched(page, folder, *arguments, read=take_results, **environment):
    """What `read` finds in the folder after each run, and the status of the patched one."""
    text = (TESTS.parent / "docs/guides" / page).read_text()
    accel, run, *words = shlex.split(re.search(r"^accel run .*", text, re.MULTILINE)[0])
    program = [word for word in words if word not in ("--fused-loss", "--compact")]
    program[0] = shutil.which(program[0]) or program[0]  # a package's command is a Python script
    interpreter = "bash" if program[0].endswith(".sh") else sys.executable
    commands = [interpreter, *program], [sys.executable, "-m", accel, run, "--strict", "--report=status.jsonl", *words]
    path = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    results = []
    for command in commands:
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            env=variables | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        results.append(read(folder))
    statuses = map(json.loads, Path(folder, "status.jsonl").read_text().splitlines())
    return *results, next(status for status in statuses if status["models"])


def assert_same_logs(patched, stock):
    assert stock
    assert all(entry["grad_norm"] > 0 for entry in stock)
    for ours, theirs in zip(patched, stock, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)


def save_checkpoint(folder, model_type="qwen3_vl"):
    """The tiny model, with a processor."""
    tiny_model.build(model_type).save_pretrained(folder)
    processor = tiny_inputs.byte_level_processor(patch_size=4)
    processor.tokenizer.pad_token = "<|endoftext|>"
    processor.save_pretrained(folder)
    return str(folder)
