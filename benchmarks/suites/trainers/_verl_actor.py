"""verl's FSDP engine on the CPU, called as its PPO trainer calls it. Ray and the rollout are left out."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel._support._runtime import require


@functools.cache
def engines() -> Any:
    """The engines' module. verl has no platform for the CPU, and must be given one before it imports that."""
    if hasattr(require("verl.utils.device"), "get_platform"):  # verl 0.8 takes the CPU by itself
        _set_cpu_platform()
    attention = require("verl.utils.attention_utils")
    try:
        attention._get_attention_functions()
    except ImportError:  # before 0.9.1, only its padding for NPUs does without flash-attn
        padding = require("verl.utils.npu_flash_attn_utils")
        functions = padding.index_first_axis, padding.pad_input, padding.rearrange, padding.unpad_input
        vars(attention)["_get_attention_functions"] = lambda: functions
    return importlib.import_module("verl.workers.engine.fsdp.transformer_impl")


def _set_cpu_platform() -> None:
    members = {
        "device_name": "cpu",
        "device_module": torch.cpu,
        "current_device": lambda self: torch.device("cpu"),
        "communication_backend_name": lambda self: "gloo",
    }
    platform = type("PlatformCPU", (require("verl.plugin.platform.platform_cuda").PlatformCUDA,), members)
    require("verl.plugin.platform").set_platform(platform())


def new_engine(checkpoint: str, model_options: dict[str, Any], engine_options: dict[str, Any]) -> Any:
    """With FSDP2 and in fp32, unless the options say otherwise. The process group must exist."""
    kind, config = engines().FSDPEngineWithLMHead, require("verl.workers.config")
    defaults = {"strategy": "fsdp2", "mixed_precision": {"param_dtype": "fp32"}, "use_torch_compile": False}
    torch.manual_seed(0)  # for LoRA's adapters
    engine = kind(
        config.HFModelConfig(path=checkpoint, override_config={"attn_implementation": "sdpa"}, **model_options),
        config.FSDPEngineConfig(**defaults | engine_options),
        config.FSDPOptimizerConfig(lr=1e-4),
        require("verl.trainer.config").CheckpointConfig(),
    )
    engine.initialize()
    return engine


def rollout(engine: Any, image: Any, question: str, answers: Sequence[str], **settings: Any) -> Any:
    """One group, as the trainer hands it to the actor. `settings` are its `meta_info`."""
    processor, tokenizer = engine.model_config.processor, engine.model_config.tokenizer
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    prompts = prompt["input_ids"].repeat(len(answers), 1)
    responses = pad_sequence([torch.tensor(ids) for ids in tokenizer(answers).input_ids], True, tokenizer.pad_token_id)
    ids = torch.cat([prompts, responses], 1)
    mask = (ids != tokenizer.pad_token_id).long()
    mrope, _ = processor.get_rope_index(
        input_ids=ids,
        attention_mask=mask,
        mm_token_type_ids=(ids == processor.image_token_id).long(),
        image_grid_thw=prompt["image_grid_thw"].repeat(len(ids), 1),
    )
    tensors = {
        "prompts": prompts,
        "responses": responses,
        "response_mask": mask[:, prompts.shape[1] :],
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": torch.cat([mask.cumsum(1)[None] - 1, mrope]).transpose(0, 1),
        "multi_modal_inputs": [{name: prompt[name] for name in ("pixel_values", "image_grid_thw")}] * len(ids),
    }
    return for_the_actor(engine, tensors, **settings)


def for_the_actor(engine: Any, tensors: dict[str, Any], **settings: Any) -> Any:
    """From padded rows to the nested ones that the engine takes."""
    rows = len(tensors["input_ids"])
    defaults = {
        "temperature": 1.0,
        "global_batch_size": rows * engine.get_data_parallel_size(),
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": rows,
        "use_remove_padding": engine.model_config.use_remove_padding,
        "use_fused_kernels": engine.model_config.use_fused_kernels,
    }
    batch = require("verl.utils.tensordict_utils").get_tensordict(tensors, defaults | settings)
    return require("verl.workers.utils.padding").left_right_2_no_padding(batch)


def old_logprobs(engine: Any, batch: Any) -> dict[str, Tensor]:
    """The responses' `log_probs` and `entropy`."""
    batch = batch.copy()
    require("verl.utils.tensordict_utils").assign_non_tensor(batch, calculate_entropy=True)
    with engine.eval_mode():
        outputs = engine.infer_batch(batch)["model_output"]
    responses_of = require("verl.workers.utils.padding").no_padding_2_padding
    return {name: responses_of(values, batch).float() for name, values in outputs.items()}


def ppo_loss(**options: Any) -> Any:
    config = require("verl.workers.config").ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **options)
    return functools.partial(require("verl.workers.utils.losses").ppo_loss, config=config)


def with_advantages(batch: Any, logprobs: Tensor) -> Any:
    """The later answers of the group are the better."""
    advantages = torch.linspace(-1, 1, len(batch))[:, None] * batch["response_mask"]
    return batch.copy().update({"old_log_probs": logprobs, "advantages": advantages})
