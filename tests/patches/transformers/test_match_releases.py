"""The command that matches releases, on two copies of the installed one."""

import shutil
import subprocess
import sys
from pathlib import Path

import match_releases
import pytest
import transformers

from accel._models._families import FAMILIES


@pytest.mark.on_demand
def test_a_planted_change_and_a_broken_family_are_named_and_fail_the_command(tmp_path):
    sound, changed = (tmp_path / f"{release}-{len(FAMILIES)}/transformers" for release in ("9.0.0", "9.1.0"))
    shutil.copytree(Path(transformers.__file__).parent, sound, ignore=shutil.ignore_patterns("__pycache__"))
    match_releases._drop_other_models(sound)
    shutil.copytree(sound, changed)
    llama = changed / "models/llama/modeling_llama.py"
    llama.write_text(llama.read_text().replace("(-x2, x1)", "(x2, -x1)"))
    (changed / "models/qwen3/modeling_qwen3.py").write_text("raise ValueError('broken')")

    command = [sys.executable, match_releases.__file__, f"--cache={tmp_path}", "9.0.0", "9.1.0"]
    done = subprocess.run(command, text=True, capture_output=True, check=False)
    lines = done.stdout.partition("Refused\n")[2].splitlines()
    refusals = [line.split(maxsplit=3) for line in lines if match_releases.EXPECTED not in line]
    assert done.returncode == 1, done.stderr
    assert {(release, family) for release, family, *_ in refusals} == {("9.1.0", "llama"), ("9.1.0", "qwen3")}
    assert [name for _, family, name, _ in refusals if family == "llama"] == ["text_rotary"]
    assert all("ValueError: broken" in reason for _, family, _, reason in refusals if family == "qwen3")
