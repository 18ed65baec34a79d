"""Qwen3.5 checkpoints with an MTP head as the released ones have it, and that head in plain PyTorch."""

import json

import family_models
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

MODEL_TYPES = ["qwen3_5", "qwen3_5_moe"]
LAYER = "mtp.layers.0."


def head_tensors(config, stacked=False):
    """Qwen3.5 has three tensors for each of the head's experts, and Qwen3.6 has them `stacked`."""
    width, size = config.hidden_size, config.head_dim
    heads, shared = config.num_attention_heads * size, config.num_key_value_heads * size

    def mlp(prefix, inner):
        sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}{name}_proj.weight": shape for name, shape in sizes.items()}

    attention = {"q_proj": (2 * heads, width), "k_proj": (shared, width), "v_proj": (shared, width)}
    attention |= {"o_proj": (width, heads), "q_norm": (size,), "k_norm": (size,)}
    layer = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    layer |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    if count := getattr(config, "num_experts", 0):
        layer |= {"mlp.gate.weight": (count, width), "mlp.shared_expert_gate.weight": (1, width)}
        layer |= mlp("mlp.shared_expert.", config.shared_expert_intermediate_size)
        for expert in range(count):
            layer |= mlp(f"mlp.experts.{expert}.", config.moe_intermediate_size)
    else:
        layer |= mlp("mlp.", config.intermediate_size)
    shapes = {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes |= {"mtp.fc.weight": (width, 2 * width)} | {LAYER + name: shape for name, shape in layer.items()}
    draws = torch.Generator().manual_seed(1)
    tensors = {name: torch.randn(s, generator=draws) * (0.1 if len(s) > 1 else 0.3) for name, s in shapes.items()}
    return with_stacks(tensors) if stacked else tensors


def with_stacks(tensors):
    prefix = f"{LAYER}mlp.experts."
    if f"{prefix}0.up_proj.weight" not in tensors:
        return tensors
    count = len(tensors[f"{LAYER}mlp.gate.weight"])
    gate, up, down = (
        torch.stack([tensors[f"{prefix}{expert}.{name}_proj.weight"] for expert in range(count)])
        for name in ("gate", "up", "down")
    )
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return others | {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}


def release(folder, model_type="qwen3_5", stacked=False, sharded=False, tied=False, change=dict):
    """Writes a checkpoint, and returns its head's tensors."""
    config = family_models.config(model_type)
    config.text_config.rope_parameters["rope_theta"] = 100.0  # so that a wrong position shows on every axis
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    kind = family_models.model_class(model_type)
    model = family_models.randomised(lambda: kind._from_config(config))
    model.save_pretrained(folder, save_original_format=False)  # the main layers' experts are stacked
    settings = json.loads((folder / "config.json").read_text())
    settings["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings))
    head, whole = change(head_tensors(config.text_config, stacked)), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(whole).items()} | head
    whole.unlink()
    names = [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)] if sharded else [whole.name]
    places = {name: names[index % len(names)] for index, name in enumerate(tensors)}
    for file in names:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file, {"format": "pt"})
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return head


def load(folder, **options):
    return pytest.importorskip("transformers").AutoModelForImageTextToText.from_pretrained(folder, **options)


def saved(folder, prefix="mtp."):
    """The tensors that a loader would find."""
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"] if index.exists() else None
    files = {name: load_file(folder / name) for name in set(places.values() if places else ["model.safetensors"])}
    tensors = {name: files[file][name] for name, file in places.items()} if places else files["model.safetensors"]
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_equal(tensors, expected):
    assert {name: t.dtype for name, t in tensors.items()} == {name: t.dtype for name, t in expected.items()}
    assert all(torch.equal(tensors[name].view(torch.uint8), expected[name].view(torch.uint8)) for name in expected)


def plain_head(model, tensors, hidden, ids, positions):
    """For one sample. `hidden` is [tokens, width], `ids` has the token after each, and `positions` is [3, tokens]."""
    config, tensors = model.config.text_config, with_stacks(tensors)

    def norm(name, x):
        return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt() * (1 + tensors[f"{name}.weight"])

    def linear(name, x):
        return x @ tensors[f"{LAYER}{name}.weight"].T

    def mlp(name, x):
        return linear(
            f"{name}.down_proj", functional.silu(linear(f"{name}.gate_proj", x)) * linear(f"{name}.up_proj", x)
        )

    def rotated(x):
        cos, sin = (t[0, :, None] for t in model.get_decoder().rotary_emb(hidden, positions[:, None]))
        first, second, rest = x.split([cos.shape[-1] // 2] * 2 + [x.shape[-1] - cos.shape[-1]], -1)
        return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)

    both = norm("mtp.pre_fc_norm_embedding", model.get_input_embeddings()(ids)), norm("mtp.pre_fc_norm_hidden", hidden)
    x = torch.cat(both, -1) @ tensors["mtp.fc.weight"].T
    normed, size = norm(f"{LAYER}input_layernorm", x), config.head_dim
    q, gate = linear("self_attn.q_proj", normed).unflatten(1, (-1, 2 * size)).chunk(2, -1)
    k, v = (linear(f"self_attn.{name}_proj", normed).unflatten(1, (-1, size)) for name in "kv")
    q, k = rotated(norm(f"{LAYER}self_attn.q_norm", q)), rotated(norm(f"{LAYER}self_attn.k_norm", k))
    mixed = functional.scaled_dot_product_attention(
        *(t.transpose(0, 1) for t in (q, k, v)), is_causal=True, enable_gqa=True
    )
    x = x + linear("self_attn.o_proj", (mixed.transpose(0, 1) * gate.sigmoid()).flatten(1))
    normed = norm(f"{LAYER}post_attention_layernorm", x)
    if f"{LAYER}mlp.gate.weight" not in tensors:
        return norm("mtp.norm", x + mlp("mlp", normed))
    shares, experts = linear("mlp.gate", normed).softmax(-1).topk(config.num_experts_per_tok)
    gate_up, down = (tensors[f"{LAYER}mlp.experts.{name}_proj"][experts] for name in ("gate_up", "down"))
    gate, up = torch.einsum("teiw,tw->tei", gate_up, normed).chunk(2, -1)
    x = x + torch.einsum("tewi,tei,te->tw", down, functional.silu(gate) * up, shares / shares.sum(-1, keepdim=True))
    return norm("mtp.norm", x + linear("mlp.shared_expert_gate", normed).sigmoid() * mlp("mlp.shared_expert", normed))


def samples():
    """The two rows of the usual batch, each by itself, and a text that is too short for the last depths."""
    batch, parts = family_models.batch("qwen3_5"), []
    for row, media in enumerate([("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]):
        real = batch["attention_mask"][row].bool()
        tokens = {name: batch[name][row, real][None] for name in ("input_ids", "mm_token_type_ids")}
        parts.append(tokens | {name: batch[name] for name in media})
    parts.append({"input_ids": torch.tensor([[7, 8, 9]]), "mm_token_type_ids": torch.zeros(1, 3, dtype=torch.long)})
    return [part | {"labels": labels_of(part["input_ids"])} for part in parts]


def labels_of(ids):
    return ids.masked_fill(ids > 255, -100)


def states(model, sample):
    """The hidden states of one sample, and its position ids."""
    inputs = {name: value for name, value in sample.items() if name != "labels"}
    positions, _ = model.model.get_rope_index(**{name: t for name, t in inputs.items() if "pixel" not in name})
    return model.model(**inputs, position_ids=positions, use_cache=False).last_hidden_state[0], positions[:, 0]


def plain_loss(model, tensors, parts, depths=3, weight=0.1, alone=False, count=None):
    total = 0
    for sample in parts:
        (hidden, positions), ids, labels = states(model, sample), sample["input_ids"][0], sample["labels"][0]
        if not alone:
            total += functional.cross_entropy(model.lm_head(hidden[:-1]), labels[1:], reduction="sum")
        for depth in range(1, min(depths + 1, len(ids) - 1)):
            hidden = plain_head(model, tensors, hidden[: len(ids) - depth], ids[depth:], positions[:, depth:])
            logits = model.lm_head(hidden[:-1])
            total += functional.cross_entropy(logits, labels[depth + 1 :], reduction="sum") * weight / depths
    return total / (count or sum((sample["labels"][0, 1:] >= 0).sum() for sample in parts))


def plain_gradients(folder, parts, alone=False, **options):
    """By the model's names, with the loss."""
    model, tensors = load(folder).requires_grad_(not alone), with_stacks(saved(folder))
    tensors = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    loss = plain_loss(model, tensors, parts, alone=alone, **options)
    loss.backward()
    return gradients([*model.named_parameters(), *tensors.items()]) | {"loss": loss.detach()}


def gradients(named):
    found = {name: weight.grad for name, weight in named if weight.grad is not None}
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in found.items()}
