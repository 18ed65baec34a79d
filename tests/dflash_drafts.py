"""DFlash checkpoints with random weights, and what each must compute."""

import json
from itertools import count

import torch
from safetensors.torch import load_file, save_file
from speculating import Scripted, like_plain
from torch.nn.functional import linear, rms_norm, silu

import accel
from accel.patches.transformers.speculation.dflash import DFlash
from generation import generate
from helpers import assert_close

BLOCK, MASK, HEADS, KV_HEADS, HEAD_DIM, THETA = 4, 200, 4, 2, 32, 50.0
FULL = [(False, None)] * 2  # for each layer: whether it is causal, and its window
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "use_sliding_window": True}


def write(folder, model, own=None, edit=lambda weights: None, **changes):
    """`own` changes the `dflash_config`. A key that is given as None is left out."""
    text = model.config.get_text_config()
    width, own = text.hidden_size, {"mask_token_id": MASK, "target_layer_ids": [0, 1]} | (own or {})
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": BLOCK, "rope_theta": THETA}
    config |= {"hidden_size": width, "vocab_size": text.vocab_size, "num_target_layers": text.num_hidden_layers}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    config |= {"num_hidden_layers": 2, "intermediate_size": 96, "dflash_config": _given(own)}
    (folder / "config.json").write_text(json.dumps(_given(config | changes)))

    q, kv = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    attention = {"q_proj": (q, width), "k_proj": (kv, width), "v_proj": (kv, width), "o_proj": (width, q)}
    layer = {f"self_attn.{n}": s for n, s in (attention | {"q_norm": (HEAD_DIM,), "k_norm": (HEAD_DIM,)}).items()}
    layer |= {"mlp.gate_proj": (96, width), "mlp.up_proj": (96, width), "mlp.down_proj": (width, 96)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"fc": (width, 2 * width), "hidden_norm": (width,), "norm": (width,)}
    generator = torch.Generator().manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {name: t / t.shape[1] ** 0.5 if t.dim() == 2 else 1 + t / 4 for name, t in weights.items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _given(config):
    return {key: value for key, value in config.items() if value is not None}


def by_definition(folder, rules=FULL):
    """For one row without padding, from the target's hidden states and the block's embeddings. It keeps nothing."""
    weights = {name.removesuffix(".weight"): t for name, t in load_file(folder / "model.safetensors").items()}

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], weights[name], 1e-6)

    def rotated(x, positions):
        angles = positions[:, None, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def block_states(hidden, x):
        context, positions = norm(linear(hidden, weights["fc"]), "hidden_norm"), torch.arange(len(hidden) + len(x))
        distances = positions[-len(x) :, None] - positions
        for at, (is_causal, window) in zip(map("layers.{}.".format, count()), rules, strict=False):
            both = torch.cat([context, norm(x, f"{at}input_layernorm")])
            q, k, v = (linear(both, weights[f"{at}self_attn.{n}_proj"]).unflatten(1, (-1, HEAD_DIM)) for n in "qkv")
            q, k = (rotated(norm(t, f"{at}self_attn.{n}_norm"), positions) for n, t in [("q", q), ("k", k)])
            k, v = (t.repeat_interleave(HEADS // KV_HEADS, 1) for t in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[-len(x) :], k) / HEAD_DIM**0.5
            unseen = (distances.abs() >= (window or len(both))) | ((distances < 0) & is_causal)
            mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), v)
            x = x + linear(mixed.flatten(1), weights[f"{at}self_attn.o_proj"])
            normed = norm(x, f"{at}post_attention_layernorm")
            gate, up = (linear(normed, weights[f"{at}mlp.{name}_proj"]) for name in ("gate", "up"))
            x = x + linear(silu(gate) * up, weights[f"{at}mlp.down_proj"])
        return norm(x, "norm")

    return block_states


def now_and_then(row, index):
    """The rows drift apart, and then so many drafts fail that the loop pauses."""
    return index % (3 + 2 * row) == 2 or 12 <= index < 24


@torch.no_grad()
def check_each_draft(model, batch, folder, block_states, monkeypatch, tokens=40, is_wrong=now_and_then, **options):
    """Random drafts would never be accepted, so the loop gets scripted ones in their place. Returns the totals."""
    draft, seen, states = accel.speculation.load_dflash(folder, model), [], []
    accel.unpatch_all()
    stock = generate(model, batch, tokens, output_hidden_states=True)
    prompt, layers = batch["input_ids"].shape[1], [index + 1 for index in draft.settings.target_layer_ids]
    hidden = torch.cat([torch.cat([step[index] for index in layers], -1) for step in stock.hidden_states], 1).cpu()
    script = Scripted(stock.sequences[:, prompt:].tolist(), BLOCK, is_wrong)
    step, guess = DFlash._step, DFlash.draft

    def noting_states(self, *args):
        states.append(step(self, *args))
        return states[-1]

    def noting_drafts(self, news, count):
        drafts, scripted = guess(self, news, count), script.draft(news, count)
        assert drafts.shape == scripted.shape
        seen.append((script.lengths, drafts.cpu(), states.pop().last_hidden_state.cpu()))
        return scripted

    monkeypatch.setattr(DFlash, "_step", noting_states)
    monkeypatch.setattr(DFlash, "draft", noting_drafts)
    totals, *_ = like_plain(model, batch, {"assistant_model": draft, **options}, tokens)

    embedding, head = (each.weight.cpu() for each in (model.get_input_embeddings(), model.get_output_embeddings()))
    masks = [draft.settings.mask_token_id] * (draft.settings.block_size - 1)
    for lengths, drafts, found in seen:
        for row, (length, padding) in enumerate(zip(lengths, (batch["attention_mask"] == 0).sum(1), strict=True)):
            if length < tokens:
                last = prompt + length - 1
                block = embedding[[int(stock.sequences[row, last]), *masks]]
                expected = block_states(hidden[row, int(padding) : last], block)
                assert_close(found[row], expected, 1e-4)
                assert drafts[row].tolist() == linear(expected, head).argmax(-1)[1 : 1 + drafts.shape[1]].tolist()
    assert seen
    return totals
