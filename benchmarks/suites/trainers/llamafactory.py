"""LLaMA-Factory's SFT and DPO, each with its default LoRA."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from accel._support._runtime import require
from accel.benchmarks.suites.trainers._workload import Sample, Workload

PACKAGE = "llamafactory"


def save_datasets(folder: Path, samples: list[Sample]) -> None:
    """Named `sft` and `dpo`, for `dataset_dir`."""
    rows = [
        {"question": f"<image>{question}", "images": [str(image)], "chosen": chosen, "rejected": rejected}
        for image, question, chosen, rejected in samples
    ]
    columns = {"prompt": "question", "images": "images"}
    answers = {"chosen": "chosen", "rejected": "rejected"}
    datasets = {
        "sft": {"file_name": "samples.json", "columns": columns | {"response": "chosen"}},
        "dpo": {"file_name": "samples.json", "columns": columns | answers, "ranking": True},
    }
    (folder / "samples.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps(datasets))


def _train(workload: Workload, stage: str) -> list[float]:
    save_datasets(workload.folder, workload.samples)
    config: dict[str, Any] = workload.arguments(pairs=stage == "dpo") | {
        "model_name_or_path": workload.checkpoint,
        "template": "qwen3_vl_nothink",
        "dataset_dir": str(workload.folder),
        "dataset": stage,
        "stage": stage,
        "do_train": True,
        "disable_gradient_checkpointing": True,
    }
    require("llamafactory.train.tuner").run_exp(config, [workload.callback()])
    logs = json.loads(Path(config["output_dir"], "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in logs if "loss" in entry]


JOBS = {"LLaMA-Factory SFT": partial(_train, stage="sft"), "LLaMA-Factory DPO": partial(_train, stage="dpo")}
