"""Calls of `generate`, with and without accel."""

import contextlib
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import accel
from accel._models import tiny_model
from accel._models._building import transformers_release
from accel.patches.transformers.caches import cache_in
from helpers import assert_close

TOKENS = 12  # just enough to repay a capture
REPLAYED = TOKENS - 4  # all but the prefill, two steps before the capture, and the check
SPECIAL = list(range(tiny_model.PAD, tiny_model.VIDEO + 1))


def generate(model, batch, tokens=TOKENS, **options):
    torch.manual_seed(0)
    usual = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "suppress_tokens": SPECIAL}
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}  # so the capture comes early
    return model.generate(**batch, **{**lengths, **usual, **options})


def cache_of(output):
    return cache_in(dict(output))


def passing(cache):
    return {"cache" if transformers_release() >= (5, 24) else "past_key_values": cache}


def states_of(cache):
    names = "keys", "values", "conv_states", "recurrent_states"
    return [t for layer in cache.layers for t in tree_leaves([getattr(layer, n, []) for n in names]) if t is not None]


def assert_same(output, stock, tolerance=1e-4):
    assert torch.equal(output.sequences.cpu(), stock.sequences.cpu())
    assert_close(output.logits, stock.logits, tolerance)


def follow(stock):
    """Options that choose stock's tokens, for dtypes in which two can tie."""

    def steer(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, stock.sequences[:, ids.shape[1], None], 0)

    return {"logits_processor": [steer]}


@contextlib.contextmanager
def decoding():
    """Yields what, on exit, has the growth of each total in `status().decoding`."""
    grown, before = SimpleNamespace(), dataclasses.asdict(accel.status().decoding)
    yield grown
    vars(grown).update({name: getattr(accel.status().decoding, name) - total for name, total in before.items()})


def at_token(number, action):
    """Options that call `action()` in the middle of `generate`."""
    seen = []

    def processor(ids, scores):
        seen.append(None)
        if len(seen) == number:
            action()
        return scores

    return {"logits_processor": [processor]}


def text_batch(device="cpu"):
    ids = tiny_model.batch(device)
    return {"input_ids": ids["input_ids"] % 200, "attention_mask": ids["attention_mask"]}


def with_lora(model, name="default", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(len(name))
    targets = r".*layers\.\d+\.\w+\.\w+_proj"
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model.eval()
    return peft.get_peft_model(model, config, name).eval()


each_tuner = pytest.mark.parametrize("tuner", ["LoRA", "DoRA", "IA3", "modules_to_save"])


def tuned(model, tuner):
    """No adapter starts as the identity."""
    peft = pytest.importorskip("peft")
    if tuner == "IA3":
        torch.manual_seed(0)
        config = peft.IA3Config(
            target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
        )
        return peft.get_peft_model(model, config).eval()
    saved = ["embed_tokens", "input_layernorm"] if tuner == "modules_to_save" else None
    return with_lora(model, use_dora=tuner == "DoRA", modules_to_save=saved)


def ending_after(batch, lengths):
    """Options under which each row's answer has its own length, and is padded from there on."""
    prompt = batch["input_ids"].shape[1]
    ends = torch.tensor(lengths, device=batch["input_ids"].device) + prompt
    criteria = [lambda ids, scores: ends <= ids.shape[1]]
    return {"stopping_criteria": criteria, "eos_token_id": tiny_model.PAD, "pad_token_id": tiny_model.PAD}
