"""For `rollout`: a tiny Qwen3-Omni with its processor, and requests with audio, images and video."""

import json
from pathlib import Path

import media
import numpy as np
import safetensors.torch
import transformers

import accel
import rollout
from accel._models import tiny_inputs

_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
_AUDIO = "<|audio_start|><|audio_pad|><|audio_end|>"
_sound = np.random.default_rng(0).normal(0, 0.1, 19200).astype(np.float32)  # 1.2 seconds
_SIZE = {"shortest_edge": 256, "longest_edge": 16384}
# Or the processor would enlarge the video to thousands of tokens, and take it for one frame a second.
PROCESSING = {"size": _SIZE, "fps": 2.0}
REQUESTS = [
    (f"Hear {_AUDIO} and see {rollout.IMAGE}!", {"audio": [_sound], "image": rollout.REQUESTS[0][1]["image"][:1]}),
    rollout.REQUESTS[1],
    (f"{_AUDIO}What is it?", {"audio": [_sound[:8000]]}),
]


def processor():
    parts, half = tiny_inputs.byte_level_processor(patch_size=4), [0.5] * 3
    core = parts.tokenizer.backend_tokenizer
    core.add_special_tokens(list(_TOKENS.values())[:3])  # in the order of their ids in `media`
    return transformers.Qwen3OmniMoeProcessor(
        image_processor=parts.image_processor,
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=4, size=_SIZE, image_mean=half, image_std=half),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=media.MELS, chunk_length=2),
        tokenizer=transformers.Qwen2TokenizerFast(
            tokenizer_object=core, eos_token="<|im_end|>", extra_special_tokens=_TOKENS
        ),
        chat_template=parts.chat_template,
    )


def save_checkpoint(folder, thinker):
    """As the released ones are, less the talker."""
    config = thinker.config.to_dict() | {"audio_end_token_id": media.AUDIO_END}
    config["vision_config"] |= {"image_size": 16, "apply_vit_abs_pos_embed": True}  # which only vLLM reads
    config["text_config"]["tie_word_embeddings"] = False
    whole = {"model_type": "qwen3_omni_moe", "architectures": ["Qwen3OmniMoeForConditionalGeneration"]}
    Path(folder, "config.json").write_text(json.dumps(whole | {"thinker_config": config, "enable_audio_output": False}))
    weights = {name: tensor.clone() for name, tensor in accel.vllm_weights(thinker)}
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    processor().save_pretrained(folder)
    return str(folder)
