"""A tiny checkpoint, three requests, and their answers from vLLM and from transformers."""

import numpy as np
import pytest
import safetensors.torch
import torch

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


def from_vllm(llm):
    """The greedy tokens of each request, and their log-probs."""
    from vllm import SamplingParams

    prompts = [{"prompt": text, "multi_modal_data": media} for text, media in REQUESTS]
    greedy = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate(prompts, greedy, use_tqdm=False)]
    return [
        [[token, step[token].logprob] for token, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]


def from_transformers(checkpoint, requests=REQUESTS):
    model, processor = demo_inputs.checkpoint(checkpoint, torch.float32)
    answers = []
    for text, media in requests:
        video = (
            {"videos": [media["video"][0]], "video_metadata": [_clip], "do_sample_frames": False}
            if "video" in media
            else {}
        )
        inputs = processor(text=[text], images=media.get("image"), return_tensors="pt", **video)
        output = model.generate(
            **inputs, max_new_tokens=STEPS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, -STEPS:].tolist()
        answers.append([[t, step[0].log_softmax(-1)[t].item()] for t, step in zip(tokens, output.logits, strict=True)])
    return answers


def assert_same(answers, expected):
    assert np.array(answers) == pytest.approx(np.array(expected), abs=1e-4, rel=0)
