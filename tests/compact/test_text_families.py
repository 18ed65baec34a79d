"""What a model without a vision encoder can be given, or made into, that the others cannot."""

import family_models
import torch

from helpers import fallbacks
from shared_batches import GROUP, as_text, batch_of, like_stock, real_in, step

BATCH = {name: batch_of(as_text(GROUP))[name] for name in ("input_ids", "attention_mask")}


def scores(model, **options):
    return lambda: model(**BATCH, **options).logits[real_in(BATCH)]


def test_a_window_that_only_the_cache_has():
    model = family_models.build("llama")
    model.config.sliding_window = 16  # longer than each row, and shorter than the compact one
    assert like_stock(scores(model)).shared_tokens == 0
    assert fallbacks("compact") == {("unsupported", "the cache")}
    assert like_stock(scores(model, use_cache=False)).shared_tokens


def test_cache_position_in_the_place_of_position_ids():
    model, positions = family_models.build("qwen3"), torch.arange(BATCH["input_ids"].shape[1]) + 5
    assert like_stock(scores(model, use_cache=False, cache_position=positions)).shared_tokens == 0
    assert fallbacks("compact") == {("unsupported", "cache_position")}


def test_a_wrapper_around_the_text_model():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, **inputs):
            return self.inner(**inputs)

    model = family_models.build("qwen3")
    model.model = Wrapper(model.model)
    assert like_stock(scores(model)).shared_tokens == 0
    assert fallbacks("compact") == {("unsupported", "Wrapper")}


def test_a_hook_on_the_embedding_sees_the_batch():
    model = family_models.build("qwen3")
    model.get_input_embeddings().register_forward_hook(lambda _, args, embeds: embeds + embeds.mean(1, keepdim=True))
    assert like_stock(lambda: step(model, BATCH)).shared_tokens == 0
    assert fallbacks("compact") == {("hooked", "Embedding")}
