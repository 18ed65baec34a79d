"""What the ranks of test_verl_sharing.py run."""

import family_models
import torch
from trainers import verl_cases
from trainers.verl_cases import ANSWERS  # noqa: F401

import accel
from accel._models import tiny_inputs
from helpers import fallbacks
from rigs import flash_attn


def save_text_model(folder, model_type):
    tokenizer = tiny_inputs.byte_level_processor(patch_size=4).tokenizer
    tokenizer.pad_token = "<|endoftext|>"
    model = family_models.build(model_type)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def stock_and_compact(checkpoint, fused_loss=True, compact=True, hook_on_rank=None, **options):
    """accel comes first, as it does through verl's entry point."""
    accel.patch_all(fused_loss=fused_loss, compact=compact)
    engine, batch = verl_cases.engine_and_batch(checkpoint, **options)
    if hook_on_rank == torch.distributed.get_rank():
        next(part for name, part in engine.module.named_modules() if name.endswith("o_proj")).register_forward_hook(
            lambda *_: None
        )
    with flash_attn.as_the_implementation(engine.module):
        with flash_attn.searches() as searches:
            patched = verl_cases.step(engine, batch)
        found = {"saved": accel.status().compact, "fallbacks": fallbacks("compact") | fallbacks("flash_lengths")}
        accel.unpatch_all()
        with flash_attn.searches() as stock_searches:
            stock = verl_cases.step(engine, batch)
    counts = {"prompt": batch["prompts"].shape[1], "searches": sum(searches), "stock's searches": sum(stock_searches)}
    return found | counts | {"patched": patched, "stock": stock}
