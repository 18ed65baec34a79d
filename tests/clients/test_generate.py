"""The ways of decoding that transformers has built in. `guidance_scale` is absent: it fails on stock."""

import pytest
import torch

from accel._models import tiny_model
from accel._models._released import MODEL_TYPES

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "prompt lookup": {"prompt_lookup_num_tokens": 2},
    "assistant": {},
    "continued": {},
    "inner states": {"output_hidden_states": True, "output_attentions": True},
}
ONE_ROW = ("prompt lookup", "assistant")


def first_row(batch):
    return {name: t[:1] if t.shape == (2, 18) else t for name, t in batch.items() if "video" not in name}


@pytest.mark.parametrize("model_type", [MODEL_TYPES[0], pytest.param(MODEL_TYPES[1], marks=pytest.mark.on_demand)])
@pytest.mark.parametrize("mode", MODES)
def test_tokens_and_logits(like_stock, model_type, mode):
    model, batch = tiny_model.build(model_type), tiny_model.batch()
    model.set_attn_implementation("eager" if mode == "inner states" else "sdpa")
    batch = first_row(batch) if mode in ONE_ROW else batch
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, **MODES[mode]}
    options["suppress_tokens"] = list(range(tiny_model.PAD, tiny_model.VIDEO + 1))

    def run():
        torch.manual_seed(0)
        helper = {"assistant_model": tiny_model.build(layers=1)} if mode == "assistant" else {}
        output = model.generate(**batch, **options, **helper)
        if mode == "continued":
            cache = {name: output[name] for name in ("cache", "past_key_values") if name in output.keys()}  # noqa: SIM118
            mask = (output.sequences != tiny_model.PAD).long()
            output = model.generate(output.sequences, attention_mask=mask, **cache, **options)
        inner = [output.hidden_states[1:], output.attentions[1:]] if mode == "inner states" else []
        return output.sequences, output.logits, *inner

    like_stock(run)
