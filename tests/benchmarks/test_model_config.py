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
    assert subject.describe(write(tmp_path, RELEASED[name])) == RELEASED[name]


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
        (changed("text_config", {"num_key_value_heads": 5}), "32, is no multiple of its num_key_value_heads, 5"),
        (changed("text_config", {"mlp_only_layers": 3}), "mlp_only_layers must be a list"),
        (changed("vision_config", {"num_heads": 0}), "num_heads must be a whole number from 1"),
        (changed("vision_config", {"spatial_merge_size": 64}), "spatial_merge_size must be a whole number"),
        (changed("vision_config", {"deepstack_visual_indexes": ["5"]}), "deepstack_visual_indexes must be a list"),
        (RELEASED["Qwen3-VL-2B"] | {"text_config": "text"}, "has no num_hidden_layers"),
    ],
)
def test_an_absurd_config_gets_one_short_line(tmp_path, capsys, config, message):
    assert main(["bench", "--model", write(tmp_path, config), "--out", str(tmp_path / "run.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"accel: error: {tmp_path}/config.json")
    assert message in line
    assert len(line) < len(str(tmp_path)) + 200
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
