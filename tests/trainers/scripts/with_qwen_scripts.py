"""Qwen's own `train()`, on a CPU. PyTorch's attention stands in for FlashAttention, and there is one rank."""

import importlib.machinery
import itertools
import json
import os
import sys
import types
from pathlib import Path

import tally
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention


def attend_to_each(q, k, v, cu_seqlens_q, causal, **_):
    pieces = [[t[a:b].transpose(0, 1) for t in (q, k, v)] for a, b in itertools.pairwise(cu_seqlens_q.tolist())]
    outputs = [scaled_dot_product_attention(*piece, is_causal=causal, enable_gqa=True) for piece in pieces]
    return torch.cat(outputs, 1).transpose(0, 1)


def labels(trainer, model, inputs, *args, **kwargs):
    return (inputs["labels"][:, 1:] != -100).sum()


def run(job, **options):
    from qwenvl.data import data_dict
    from qwenvl.train.train_qwen import train

    def train_and_read():
        train(attn_implementation="sdpa")
        return json.loads(Path(output, "trainer_state.json").read_text())["log_history"]

    output = f"output-{os.getpid()}-{job}"
    data_dict["test"] = {"annotation_path": "samples.json", "data_path": "."}
    options = tally.ARGUMENTS | {"output_dir": output, "report_to": "none", "dataset_use": "test"} | options
    options |= {"model_name_or_path": "qwen3-vl", "per_device_train_batch_size": 2, "gradient_checkpointing": True}
    options |= {"min_pixels": 256, "max_pixels": 4096}
    sys.argv[1:] = [f"--{name}={value}" for name, value in options.items()]
    transformers.set_seed(0)
    tally.record(job, train_and_read)


for name in ("flash_attn", "flash_attn.flash_attn_interface"):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__, module.flash_attn_varlen_func = importlib.machinery.ModuleSpec(name, None), attend_to_each
root = Path(os.environ["QWEN3_VL_CHECKOUT"], "qwen-vl-finetune")
sys.path[:0] = [str(root), str(root / "qwenvl/train")]
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
tally.count_calls(transformers.Trainer, "training_step", "scored", labels)
run("padded", tune_mm_llm=True, tune_mm_mlp=True)
run("LoRA", lora_enable=True, lora_dropout=1e-9)  # it reads 0 as 0.05, and compact draws other noise
run("flattened", tune_mm_llm=True, tune_mm_mlp=True, data_flatten=True)  # last, since its patches stay
