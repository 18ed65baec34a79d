"""vLLM's vision tower without an engine, and the count of what one of its blocks does."""

import copy
from types import SimpleNamespace
from unittest import mock

import torch

from accel._models import tiny_model
from accel.benchmarks.runner import counter

GRIDS = [[1, 4, 6], [2, 2, 4]]  # an image, and a video of two frames
TINY = tiny_model.describe()["vision_config"]
RELEASED = TINY | {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}  # the 8B model's


def one_rank():
    """A context with all that the layers ask of their process group."""
    return mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(world_size=1, rank_in_group=0))


def build(dtype=torch.float32, device="cpu", sizes=TINY, config=None, **changes):
    from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
    from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer

    tower = Qwen3_VisionTransformer(config or Qwen3VLVisionConfig(**sizes | {"deepstack_visual_indexes": []} | changes))
    tower.rotary_pos_emb = copy.deepcopy(tower.rotary_pos_emb)  # which vLLM shares between models
    generator = torch.Generator().manual_seed(0)
    for module in tower.modules():
        module.cpu_linear = torch.nn.functional.linear  # the CPU's loader would choose it
        # Plain parameters, since neither Dynamo nor the Ascend rig can follow vLLM's. test_engine.py has those.
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = torch.empty(parameter.shape)
            if sizes is TINY:
                values.normal_(float(values.dim() == 1 and name == "weight"), 0.1, generator=generator)
            module._parameters[name] = torch.nn.Parameter(values)
    return tower.to(device, dtype)


def run(tower, grids=GRIDS, **options):
    pixels = torch.randn(sum(t * h * w for t, h, w in grids), 96, generator=torch.Generator().manual_seed(0))
    return tower(pixels, grids, **options)


def count_a_block(tower):
    """The launches and the bytes moved outside matmuls and attention, for 4096 patches: two blocks less one."""
    totals, matmuls = [], (*counter._MATMUL, "unquantized_gemm")  # vllm-ascend's
    for blocks in (tower.blocks, tower.blocks[:1]):
        shorter = copy.copy(tower)
        shorter._modules = tower._modules | {"blocks": blocks}
        with mock.patch.object(counter, "_MATMUL", matmuls), counter.counting(tower) as total:
            run(shorter, [[1, 64, 64]])
        totals.append(total)
    block = totals[0] - totals[1]
    return block["launches"] - 5, block["bytes_moved"]  # four matmuls, and attention
