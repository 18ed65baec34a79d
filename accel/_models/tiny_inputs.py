"""A processor and an image for models with random weights. Neither needs a download."""

from typing import Any

from accel._models import tiny_model
from accel._support._runtime import require

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_level_processor(patch_size: int = 16) -> Any:
    """The real processor class over a tokenizer of one token for each byte, for images up to 256 tokens."""
    require("torchvision")
    transformers, tokenizers = require("transformers"), require("tokenizers")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    core.add_special_tokens(tiny_model.SPECIAL_TOKENS)
    tokenizer = transformers.Qwen2TokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")

    token_area = (2 * patch_size) ** 2
    settings = {
        "patch_size": patch_size,
        "size": {"shortest_edge": 4 * token_area, "longest_edge": 256 * token_area},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**settings),
        video_processor=transformers.Qwen3VLVideoProcessor(**settings),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    )


def generated_image() -> Any:
    mandelbrot = require("PIL.Image").effect_mandelbrot((384, 256), (-2.2, -1.2, 1, 1.2), 40)
    return require("PIL.ImageOps").colorize(mandelbrot, "navy", "gold")
