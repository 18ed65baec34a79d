"""accel's drafts beside those of z-lab's own model, and of Model-Optimizer's before its export."""

import importlib

import family_models
import pytest
import torch
from dflash_drafts import BLOCK, MASK, SLIDING, check_each_draft, write

from generation import text_batch

pytestmark = pytest.mark.on_demand


@pytest.mark.parametrize(
    "config",
    [
        {},
        SLIDING,
        SLIDING | {"is_causal": False, "sliding_window": 3},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    ],
)
def test_z_lab(config, tmp_path, monkeypatch):
    model = family_models.build("qwen3")
    theirs = pytest.importorskip("dflash.model").DFlashDraftModel.from_pretrained(write(tmp_path, model, **config))

    def block_states(hidden, block):
        positions = torch.arange(len(hidden) + len(block))[None]
        return theirs(positions, noise_embedding=block[None], target_hidden=hidden[None])[0]

    check_each_draft(model, text_batch(), tmp_path, block_states, monkeypatch)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"dflash_swa_window_size": 6}, {"dflash_draft_attention": "causal"}])
def test_model_optimizer(model_type, options, tmp_path, monkeypatch):
    pytest.importorskip("modelopt")
    layers = {"num_hidden_layers": 2, "target_layer_ids": [0, 1], "intermediate_size": 96, "initializer_range": 0.1}
    layers |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = {"dflash_block_size": BLOCK, "dflash_mask_token_id": MASK, "dflash_architecture_config": layers} | options
    convert = importlib.import_module("modelopt.torch.speculative").convert
    theirs = convert(family_models.build(model_type), [("dflash", config)]).eval()
    theirs.get_exporter().export(tmp_path)

    def block_states(hidden, block):
        mask = theirs._build_generate_swa_mask(len(hidden), 1, hidden.dtype, hidden.device)
        return theirs.dflash_module(block[None], hidden[None], torch.arange(len(hidden) + len(block))[None], mask)[0]

    model, batch = family_models.build(model_type), family_models.batch(model_type)
    check_each_draft(model, batch, tmp_path, block_states, monkeypatch)
