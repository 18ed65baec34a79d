"""A tiny checkpoint, three requests, and their answers from vLLM and from transformers."""

import contextlib
import importlib.metadata

import numpy as np
import pytest
import safetensors.torch
import torch

import accel
from accel._cli import demo_inputs
from accel._models import tiny_inputs, tiny_model

STEPS = 6
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
_noise = np.random.default_rng(0).integers(256, size=(4, 48, 48, 3), dtype=np.uint8)
_clip = {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3], "duration": 2.0}
REQUESTS = [
    (f"See {IMAGE} and {IMAGE}!", {"image": [_noise[0, :32], _noise[1, :, :16]]}),
    (f"{VIDEO}What moves?", {"video": (_noise[:, :16, :24], _clip | {"do_sample_frames": False})}),
    ("Only words", {}),
]
OPTIONS = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so that the prompts are cut into chunks, some within an image
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.1,
    "enable_prefix_caching": False,
    "mm_processor_cache_gb": 0,
    "skip_mm_profiling": True,
}


def is_vllm_0_23():
    return importlib.metadata.version("vllm").startswith("0.23")


def save_checkpoint(folder, model_type="qwen3_vl", layers=2):
    model = tiny_model.build(model_type, layers=layers)
    model.save_pretrained(folder)
    # vLLM wants the experts transposed, as the released checkpoints have them.
    weights = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    tiny_inputs.byte_level_processor(patch_size=4).save_pretrained(folder)
    return str(folder)


def start(checkpoint, **options):
    from vllm import LLM

    return LLM(checkpoint, **{"enforce_eager": True, **OPTIONS, **options})


@contextlib.contextmanager
def in_this_process(checkpoint, **options):
    from vllm.distributed import cleanup_dist_env_and_memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        llm = start(checkpoint, **options)
    try:
        yield llm
    finally:
        cleanup_dist_env_and_memory()


def from_vllm(llm, requests=REQUESTS):
    """The greedy tokens of each request, and their log-probs."""
    from vllm import SamplingParams

    prompts = [{"prompt": text, "multi_modal_data": media} for text, media in requests]
    greedy = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate(prompts, greedy, use_tqdm=False)]
    return [
        [[token, step[token].logprob] for token, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]


def from_transformers(checkpoint, requests=REQUESTS):
    return from_model(*demo_inputs.checkpoint(checkpoint, torch.float32), requests)


def from_model(model, processor, requests=REQUESTS, **processing):
    answers = []
    for text, media in requests:
        more = {"audio": media["audio"]} if "audio" in media else {}
        if "video" in media:
            more |= {"videos": [media["video"][0]], "video_metadata": [_clip], "do_sample_frames": False}
        inputs = processor(text=[text], images=media.get("image"), return_tensors="pt", **more, **processing)
        output = model.generate(
            **inputs, max_new_tokens=STEPS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, -STEPS:].tolist()
        answers.append([[t, step[0].log_softmax(-1)[t].item()] for t, step in zip(tokens, output.logits, strict=True)])
    return answers


def assert_same(answers, expected):
    assert np.array(answers) == pytest.approx(np.array(expected), abs=1e-4, rel=0)


def trained(model, experts, adapted=("q_proj", "o_proj", "qkv")):
    """As after some steps: every weight has moved, and there are adapters, on the stacks of experts too."""
    import peft

    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if experts else None
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=1,
        target_modules=list(adapted),
        target_parameters=stacks,
        modules_to_save=["lm_head"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(model, config).eval()
    model.lm_head.modules_to_save["default"].weight.data *= 1.5
    return model


def push(llm, model):
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": accel.vllm_weights(model)})
