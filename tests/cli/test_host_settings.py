import json
import os

import pytest

from accel._cli import main
from accel._cli.host_settings import review

TUNED = {
    "TASK_QUEUE_ENABLE": "2",
    "CPU_AFFINITY_CONF": "1",
    "HCCL_OP_EXPANSION_MODE": "AIV",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "LD_PRELOAD": "/usr/lib/libjemalloc.so.2",
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"ASCEND_LAUNCH_BLOCKING": " 1"}, [("conflict", "TASK_QUEUE_ENABLE")]),
        ({"TASK_QUEUE_ENABLE": "true"}, [("unknown", "TASK_QUEUE_ENABLE")]),
        ({"HCCL_OP_EXPANSION_MODE": "vector"}, [("unknown", "HCCL_OP_EXPANSION_MODE")]),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, [("conflict", "PYTORCH_NPU_ALLOC_CONF")]),
        ({"PYTORCH_NPU_ALLOC_CONF": "max_split_size_mb:64"}, []),
        (
            {"PYTORCH_NPU_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True"},
            [("conflict", "PYTORCH_NPU_ALLOC_CONF")],
        ),
    ],
)
def test_conflicts(change, expected):
    assert [note[:2] for note in review(TUNED | change, {"npu"}) if note.kind != "advice"] == expected


def test_advice_suits_the_devices():
    assert {note.variable for note in review({}, {"npu", "cpu"})} == TUNED.keys()
    assert {note.variable for note in review({}, {"cuda", "cpu"})} == {"PYTORCH_CUDA_ALLOC_CONF", "LD_PRELOAD"}
    assert review(TUNED, {"cpu"}) == []


def test_doctor_flags_a_conflict_and_changes_nothing(capsys, monkeypatch):
    settings = {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first = report["host_settings"][0]
    assert any(first["text"] in problem for problem in report["problems"])
    assert (first["kind"], first["variable"]) == ("conflict", "TASK_QUEUE_ENABLE")
    assert settings.items() <= os.environ.items()
