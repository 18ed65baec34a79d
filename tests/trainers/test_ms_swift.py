"""The commands of docs/guides/ms-swift.md, through ms-swift's command line, stock and patched."""

import collections
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers import GenerationConfig

import rollout
from accel._models import tiny_inputs, tiny_model
from documented_runs import SCRIPTS
from helpers import TESTS

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("swift"), reason="ms-swift is not installed"),
]
STEPS = 3
ANSWERS = ["A set" + " of points" * (number % 4) for number in range(2 * STEPS)]
REJECTED = "No idea."
ENDING = 2  # the tokens after an answer, which are scored too
SMALL_AND_OFFLINE = f"""
    --model_type qwen3_vl --template qwen3_vl --check_model false --use_hf true --report_to none
    --use_cpu true --torch_dtype float32 --bf16 false --fp16 false --dataloader_num_workers 0
    --max_steps {STEPS} --gradient_accumulation_steps 1 --learning_rate 1e-3 --logging_steps 1
    --output_dir output --add_version false --save_strategy no --dataloader_persistent_workers false
"""
# Completions of several lengths, and a reward that tells them apart.
SAMPLING = (
    "--max_completion_length 16 --stop_words a b c d e f g h i j k l m n o p --temperature 0.8 --log_entropy true"
)
REWARD = "--reward_funcs soft_overlong --soft_cache_length 15"


class Run(NamedTuple):
    logs: list[dict[str, float]]
    rows: dict[str, int]
    status: dict

    @property
    def calls(self):
        return collections.Counter({each["op"]: each["calls"] for each in self.status["kernels"] if each["calls"]})


def recipe(heading):
    """The options of `accel run`, and the command that it runs."""
    page = (TESTS.parent / "docs/guides/ms-swift.md").read_text()
    command = re.search(rf"## {heading}\n\n```sh\naccel run (.*?)```", page, re.DOTALL)[1].replace("\\\n", "")
    options, swift, arguments = command.partition("swift ")
    return options, swift + arguments


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ms-swift")
    checkpoint = rollout.save_checkpoint(folder / "Qwen3-VL-8B-Instruct")
    media = list(range(tiny_model.START, tiny_model.VIDEO + 1))
    GenerationConfig(eos_token_id=tiny_model.STOP, suppress_tokens=media).save_pretrained(checkpoint)
    files = collections.defaultdict(list)
    for number, answer in enumerate(ANSWERS):
        tiny_inputs.generated_image().rotate(40 * number).resize((16 + 8 * number, 16)).save(folder / f"{number}.png")
        prompt = {"messages": [{"role": "user", "content": "<image>What is it?"}], "images": [f"{number}.png"]}
        sample = prompt | {"messages": [*prompt["messages"], {"role": "assistant", "content": answer}]}
        for name, row in {"prompts": prompt, "sft": sample, "dpo": sample | {"rejected_response": REJECTED}}.items():
            files[name].append(json.dumps(row))
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder


def run(folder, command, options=None):
    shutil.rmtree(folder / "output", ignore_errors=True)
    (report := folder / "report.json").write_text("")
    words = shlex.split(f"{command} {SMALL_AND_OFFLINE}")
    words += ["--external_plugins", str(SCRIPTS / "ms_swift_plugin.py")]
    if options is not None:
        words = [sys.executable, "-m", "accel", "run", "--report", str(report), *options.split(), *words]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    local = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}
    done = subprocess.run(words, cwd=folder, env=os.environ | local | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    history = json.loads((folder / "output/logging.jsonl").read_text().splitlines()[-1])["log_history"]
    logs = [{name: value for name, value in each.items() if name != "step_time"} for each in history if "loss" in each]
    assert len(logs) == STEPS
    statuses = [status for status in map(json.loads, report.read_text().splitlines()) if status["models"]]
    return Run(logs, json.loads((folder / "rows.json").read_text()), statuses[0] if statuses else {})


def assert_same_and_fused(patched, stock):
    assert all(step["grad_norm"] > 0 for step in stock.logs)
    assert patched.logs == [pytest.approx(step, rel=1e-4, abs=2e-5) for step in stock.logs]
    assert all(patched.calls[op] for op in ("add_rms_norm", "cross_entropy", "lora_linear")), patched.calls


def assert_compact(patched):
    assert patched.status["compact"]["padding_tokens"]
    assert patched.status["compact"]["shared_tokens"]
    assert [each for each in patched.status["fallbacks"] if each["name"] in ("compact", "lora", "generate")] == []


def without(name, stock):
    return stock._replace(logs=[{key: value for key, value in step.items() if key != name} for step in stock.logs])


def test_sft(folder):
    options, command = recipe("SFT with LoRA")
    stock, patched = run(folder, command), run(folder, command, options)
    assert_same_and_fused(patched, stock)
    assert_compact(patched)

    fused = run(folder, command, f"{options} --fused-loss")
    assert_same_and_fused(fused, without("token_acc", stock))
    scored = sum(len(answer) + ENDING for answer in ANSWERS)
    assert fused.rows == {"fused": scored, "stock": 0}
    assert stock.rows["stock"] > scored


def test_sft_on_one_row_with_dropout(folder):
    """ms-swift then passes a boolean `logits_to_keep`, and the labels of those places alone."""
    command = f"{recipe('SFT with LoRA')[1]} --per_device_train_batch_size 1 --lora_dropout 0.05"
    stock, patched, fused = (
        run(folder, command),
        run(folder, command, ""),
        run(folder, command, "--fused-loss --compact"),
    )
    assert_same_and_fused(patched, stock)
    assert_same_and_fused(fused, without("token_acc", stock))
    assert fused.rows == {"fused": stock.rows["stock"] - STEPS, "stock": 0}


def test_dpo(folder):
    options, command = recipe("DPO")
    stock, patched = run(folder, command), run(folder, command, options)
    assert_same_and_fused(patched, stock)
    assert_compact(patched)
    assert 2 * patched.status["compact"]["shared_patches"] == patched.status["compact"]["patches"]
    scored = sum(len(answer) + len(REJECTED) + 2 * ENDING for answer in ANSWERS)
    assert patched.rows == {"fused": 2 * scored, "stock": 0}  # the policy and the reference
    assert stock.rows["stock"] > 2 * scored


def test_grpo(folder):
    options, command = recipe("GRPO")
    command = f"{command} {SAMPLING} {REWARD}"
    stock, patched = run(folder, command), run(folder, command, options)
    assert_same_and_fused(patched, stock)
    assert_compact(patched)
    assert patched.calls["shared_decode_attention"]
    scored = sum(4 * step["completions/mean_length"] for step in stock.logs)
    assert patched.rows == {"fused": 3 * scored, "stock": 0}  # the old, the reference and the current policy
    assert stock.rows["stock"] > 3 * scored
