"""A group with token ids of its own, which needs no processor, and what the ranks of test_verl_sharing.py run on it."""

import family_models
import torch
from trainers import verl_cases

import accel
from accel._models._families import BY_TYPE
from accel.benchmarks.suites.trainers import _verl_actor as actor
from helpers import fallbacks
from rigs import flash_attn
from shared_batches import PROMPT, as_text, batch_of, positions_of

ANSWERS = [[10, 11, 12, 13], [14, 15, 16, 17, 18, 19, 20], [21, 22, 23]]
PROMPT_LENGTH = len(as_text([PROMPT])[0])


def save(folder, model_type):
    family_models.build(model_type).save_pretrained(folder)
    return str(folder)


def group(engine, **settings):
    model_type, rows = engine.model_config.hf_config.model_type, [[*PROMPT, *answer] for answer in ANSWERS]
    batch = batch_of(rows if BY_TYPE[model_type].vision else as_text(rows))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    tensors = {
        "prompts": ids[:, :PROMPT_LENGTH],
        "responses": ids[:, PROMPT_LENGTH:],
        "response_mask": mask[:, PROMPT_LENGTH:],
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": positions_of(family_models.build(model_type), batch).movedim(-2, 0),
    }
    if BY_TYPE[model_type].vision:
        one = batch_of([PROMPT])
        tensors["multi_modal_inputs"] = [{name: one[name] for name in ("pixel_values", "image_grid_thw")}] * len(ids)
    return actor.for_the_actor(engine, tensors, **settings)


def stock_and_compact(checkpoint, model=None, engine=None, fused_loss=True, compact=True, hook_on=None, **settings):
    """accel comes before the model, as it does through verl's entry point. `hook_on` is a rank."""
    accel.patch_all(fused_loss=fused_loss, compact=compact, strict=True)
    engine = verl_cases.new_engine(checkpoint, {"load_tokenizer": False, **(model or {})}, engine or {})
    batch = group(engine, **settings)
    if hook_on == torch.distributed.get_rank():
        part = next(part for name, part in engine.module.named_modules() if name.endswith("o_proj"))
        part.register_forward_hook(lambda *_: None)
    with flash_attn.as_the_implementation(engine.module):
        with flash_attn.searches() as searches:
            patched = verl_cases.step(engine, batch)
        found = {"saved": accel.status().compact, "fallbacks": fallbacks("compact") | fallbacks("flash_lengths")}
        accel.unpatch_all()
        with flash_attn.searches() as stock_searches:
            stock = verl_cases.step(engine, batch)
    return found | {"searches": (sum(stock_searches), sum(searches)), "patched": patched, "stock": stock}
