"""ms-swift's SFT, DPO and GRPO, each with its default LoRA, without dropout."""

import json
import os
from functools import partial
from typing import Any

from accel._models import tiny_model
from accel._support._runtime import require
from accel.benchmarks.suites.trainers._workload import NEW_TOKENS, ROWS, Sample, Workload, mean_token

PACKAGE = "swift"
# ms-swift would ask the hub about the checkpoint, and tell the model by its name.
_LOCAL_MODEL = {"model_type": "qwen3_vl", "template": "qwen3_vl", "check_model": False, "use_hf": True}


def use_tiny_token_ids() -> None:
    """The template has the released ones built in."""
    template = require("swift.template.templates.qwen").Qwen3VLTemplate
    template.image_token_id, template.video_token_id = tiny_model.IMAGE, tiny_model.VIDEO


def _row(sample: Sample, stage: str) -> dict[str, Any]:
    """Of a dataset for `sft`, `dpo` or `grpo`."""
    messages = [{"role": "user", "content": f"<image>{sample.question}"}]
    if stage != "grpo":
        messages.append({"role": "assistant", "content": sample.chosen})
    rejected = {"rejected_response": sample.rejected} if stage == "dpo" else {}
    return {"messages": messages, "images": [str(sample.image)], **rejected}


def _train(workload: Workload, stage: str, figure: str = "loss", **options: Any) -> list[float]:
    os.environ["MODELSCOPE_CACHE"] = str(workload.folder)
    use_tiny_token_ids()
    dataset = workload.folder / "samples.jsonl"
    dataset.write_text("\n".join(json.dumps(_row(sample, stage)) for sample in workload.samples))
    require("swift.callbacks").callbacks_map["clock"] = lambda arguments, trainer: workload.callback()
    arguments = workload.arguments(pairs=stage == "dpo") | _LOCAL_MODEL
    arguments |= {
        "model": workload.checkpoint,
        "dataset": [str(dataset)],
        "callbacks": ["clock"],
        "torch_dtype": "float32",
        "fp16": False,
        "lora_dropout": 0.0,
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
    }
    swift = require("swift")
    if stage == "sft":
        result = swift.sft_main(swift.SftArguments(**arguments | options))
    else:
        result = swift.rlhf_main(swift.RLHFArguments(rlhf_type=stage, **arguments | options))
    return [entry[figure] for entry in result["log_history"] if figure in entry]


def _reward(completions: list[str], response_token_ids: list[list[int]], **others: Any) -> list[float]:
    return mean_token(response_token_ids)


def grpo(workload: Workload) -> list[float]:
    """A step includes its rollout. Its loss is about zero, so the norm of the gradient is compared."""
    options = {"reward_funcs": [_reward], "num_generations": ROWS, "max_completion_length": NEW_TOKENS}
    return _train(workload, "grpo", "grad_norm", **options)


JOBS = {
    "ms-swift SFT": partial(_train, stage="sft"),
    "ms-swift DPO": partial(_train, stage="dpo"),
    "ms-swift GRPO": grpo,
}
