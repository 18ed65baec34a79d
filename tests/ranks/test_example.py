"""examples/finetune.py learns, and saves what it has learnt."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from PIL import Image
from ranks import jobs
from ranks.launcher import LOOPBACK, TIMEOUT

import rollout
from accel._cli import demo_inputs
from accel._models import tiny_model

pytest.importorskip("torchvision")


def test_it_learns(ranks, tmp_path):
    (losses, calls), (others, _) = ranks.run(jobs.example, "--epochs=1", f"--output={tmp_path / 'tuned'}")
    assert losses == others
    assert losses[-1] < losses[0] - 0.5
    assert calls["swiglu"]
    tuned, _ = demo_inputs.checkpoint(str(tmp_path / "tuned"), torch.float32)
    before = tiny_model.build().state_dict()
    moved = {name: (weight - before[name]).abs().max() for name, weight in tuned.state_dict().items()}
    assert [name for name, distance in moved.items() if not 0 < distance < 0.05] == []


@pytest.mark.on_demand
def test_on_the_user_s_files_it_takes_the_mean_over_all_labels(ranks, tmp_path):
    """The one step is the same whether the two chats go to a rank each, or together to both."""
    Image.new("RGB", (40, 24), "red").save(tmp_path / "red.png")
    questions = [{"type": "image", "image": str(tmp_path / "red.png")}, {"type": "text", "text": "Say a lot"}]
    with (tmp_path / "chats.jsonl").open("w") as file:
        for question, answer in zip(questions, ["red", "a much longer answer"], strict=True):
            reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
            print(json.dumps({"messages": [{"role": "user", "content": [question]}, reply]}), file=file)
    files = [f"--model={rollout.save_checkpoint(tmp_path / 'model')}", f"--data={tmp_path / 'chats.jsonl'}"]
    apart, together = (ranks.run(jobs.example, *files, "--learning-rate=1e-3", f"--share={n}")[0][0] for n in (1, 2))
    assert len(apart) == 3
    assert apart == pytest.approx(together, rel=1e-4)


@pytest.mark.on_demand
def test_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    on_this_host = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, jobs.EXAMPLES / "finetune.py", "--share=2"]
    with subprocess.Popen(command, env=on_this_host, text=True, stdout=subprocess.PIPE) as process:
        try:
            printed, _ = process.communicate(timeout=2 * TIMEOUT)
        finally:
            process.terminate()  # which torchrun passes on to its ranks
    assert process.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
