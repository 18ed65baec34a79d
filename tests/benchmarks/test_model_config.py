"""A config.json that a user gives to --model."""

import json
import math

import pytest

from accel._cli import main
from accel._models._released import RELEASED
from accel.benchmarks.runner import subject


def write(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def changed(part, change, name="Qwen3-VL-30B-A3B"):
    return RELEASED[name] | {part: RELEASED[name][part] | change}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_config_is_read_as_it_is(tmp_path, name):
    folder = write(tmp_path, RELEASED[name])
    assert subject.buildable(folder, subject.describe(folder)) == RELEASED[name]


def test_a_size_that_is_left_out_is_counted_as_transformers_builds_it(tmp_path):
    config = changed("text_config", {}, "Qwen3-VL-4B")  # whose heads are wider than their share of the hidden size
    del config["text_config"]["head_dim"]
    folder = write(tmp_path, config)
    assert subject.buildable(folder, subject.describe(folder)) == RELEASED["Qwen3-VL-4B"]


def test_a_whole_float_becomes_an_integer(tmp_path):
    found = subject.describe(write(tmp_path, changed("text_config", {"hidden_size": 2048.0})))
    assert json.dumps(found) == json.dumps(RELEASED["Qwen3-VL-30B-A3B"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (changed("text_config", {"hidden_size": math.inf}), "hidden_size must be a whole number from 1 to"),
        (changed("text_config", {"vocab_size": "9" * 9999}), "vocab_size must be a whole number"),
        (changed("text_config", {"num_hidden_layers": 10**12}), "num_hidden_layers must be a whole number"),
        (changed("text_config", {"num_hidden_layers": 0}), "num_hidden_layers cannot be 0"),
        (changed("text_config", {"decoder_sparse_step": 0}), "decoder_sparse_step must be a whole number from 1"),
        (changed("text_config", {"num_key_value_heads": None}), "has no num_key_value_heads"),
        (changed("text_config", {"num_key_value_heads": 5}), "32, is not a multiple of num_key_value_heads, 5"),
        (changed("text_config", {"mlp_only_layers": 3}), "mlp_only_layers must be a list"),
        (changed("vision_config", {"num_heads": 0}), "num_heads must be a whole number from 1"),
        (changed("vision_config", {"spatial_merge_size": 64}), "spatial_merge_size must be a whole number"),
        (changed("vision_config", {"deepstack_visual_indexes": ["5"]}), "deepstack_visual_indexes must be a list"),
        (RELEASED["Qwen3-VL-2B"] | {"text_config": "text"}, "has no num_hidden_layers"),
        (changed("text_config", {"hidden_act": "swish2"}), "cannot build text_config.hidden_act = 'swish2'"),
        (changed("vision_config", {"hidden_act": "gelu2"}), "cannot build vision_config.hidden_act = 'gelu2'"),
        (changed("text_config", {"rope_scaling": {"rope_type": "magic"}}), "cannot build text_config.rope_scaling"),
        (changed("text_config", {"pad_token_id": 10**6}), "cannot build text_config.pad_token_id"),
        (changed("text_config", {"head_dim": 127}), "head_dim must be even"),
        (changed("text_config", {"num_experts_per_tok": 129}), "num_experts_per_tok exceeds"),
        (changed("text_config", {"vocab_size": 1000}), "vision_start_token_id must be a token id that no other"),
        (changed("text_config", {"attention_dropout": 2.0}), "attention_dropout must be from 0 to 1"),
        (changed("vision_config", {"out_hidden_size": 64}), "out_hidden_size must equal the hidden_size of the text"),
        (changed("vision_config", {"num_heads": 64}), "divided by num_heads must be a multiple of 4"),
        (changed("vision_config", {"deepstack_visual_indexes": [27]}), "deepstack_visual_indexes must be different"),
        (RELEASED["Qwen3-VL-30B-A3B"] | {"model_type": "qwen3_vl"}, "num_experts, but its model_type has no experts"),
    ],
)
def test_an_absurd_config_gets_one_short_line(tmp_path, capsys, config, message):
    assert main(["bench", "--model", write(tmp_path, config), "--out", str(tmp_path / "run.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"accel: error: {tmp_path}/config.json")
    assert message in line
    assert len(line) < len(str(tmp_path)) + 250
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
