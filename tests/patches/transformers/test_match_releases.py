"""The command that matches releases, on copies of the installed one."""

import shutil
import subprocess
import sys
from pathlib import Path

import match_releases
import pytest
import transformers

from accel._models._families import FAMILIES


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def run(cache, release):
    """The exit code, and each unexpected refusal as its family, patch, cause and reason."""
    command = [sys.executable, match_releases.__file__, f"--cache={cache}", release]
    done = subprocess.run(command, text=True, capture_output=True, check=False)
    assert done.stdout, done.stderr
    lines = done.stdout.partition("Refused\n")[2].splitlines()
    return done.returncode, [line.split(maxsplit=4)[1:] for line in lines]


@pytest.mark.on_demand
def test_planted_changes_and_a_broken_family_are_named_and_fail_the_command(tmp_path):
    sound, changed, unwatched = (tmp_path / f"9.{minor}.0-{len(FAMILIES)}/transformers" for minor in range(3))
    shutil.copytree(Path(transformers.__file__).parent, sound, ignore=shutil.ignore_patterns("__pycache__"))
    match_releases._drop_other_models(sound)
    assert run(tmp_path, "9.0.0") == (0, [])

    shutil.copytree(sound, changed)
    replace(changed / "models/llama/modeling_llama.py", "(-x2, x1)", "(x2, -x1)")
    replace(changed / "models/qwen3_vl/modeling_qwen3_vl.py", "if inputs_embeds is None:", "if None is inputs_embeds:")
    (changed / "models/qwen3/modeling_qwen3.py").write_text("raise ValueError('broken')")
    code, refusals = run(tmp_path, "9.1.0")
    assert code == 1
    assert [row[:3] for row in refusals if row[0] != "qwen3"] == [
        ["all", "mixed_batches", "failed"],
        ["llama", "text_rotary", "replaced"],
    ]
    assert {"ValueError: broken" in reason for family, *_, reason in refusals if family == "qwen3"} == {True}

    # A watcher is "absent" whatever is wrong with it, and must fail the command even so.
    shutil.copytree(sound, unwatched)
    replace(unwatched / "masking_utils.py", "_preprocess_mask_arguments", "_prepare_mask_arguments")
    code, refusals = run(tmp_path, "9.2.0")
    assert (code, [row[:3] for row in refusals]) == (1, [["all", "status", "absent"]])
