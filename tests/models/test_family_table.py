"""The family table decides what FLOPs and batching take, and the docs show it."""

import subprocess
import sys

import family_models
import pytest

from accel import batching, flops
from accel._models import _families
from accel._models._families import FAMILIES, find_family
from helpers import TESTS

each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)


@each_family
def test_a_row_describes_its_config(family):
    config = family_models.config(family.model_type)
    text = config.text_config if family.vision else config
    assert config.model_type == family.config_type
    assert find_family(config.model_type) is find_family(family.model_type) is family
    assert hasattr(config, "audio_config") == family.audio
    assert hasattr(type(text)(), "num_experts_per_tok") == family.moe


@each_family
def test_flops_takes_the_families_that_say_so(family):
    config = family_models.config(family.model_type)
    if family.flops:
        assert flops.count(config, [8]).total > 0
    else:
        with pytest.raises(ValueError, match=rf"does not support {family.model_type}\."):
            flops.count(config, [8])


@each_family
def test_batching_takes_the_families_that_say_so(family):
    config, batch = family_models.config(family.model_type), {"input_ids": [[1, 2]]}
    if family.batching:
        assert batching.position_ids(config, batch).tolist() == [[[0, 1]]] * 3
    else:
        with pytest.raises(ValueError, match=f"not {family.model_type}$"):
            batching.position_ids(config, batch)


@pytest.mark.parametrize("model_type", [None, "", "gpt2", ["llama"], {}])
def test_anything_else_is_no_family(model_type):
    assert find_family(model_type) is None


def test_the_table_needs_only_the_standard_library():
    assert subprocess.run([sys.executable, "-I", "-S", _families.__file__], check=False).returncode == 0


def coverage_table():
    rows = [["`model_type`", "`accel.flops`", "`accel.batching`", "`accel.vllm_weights`", "Commands"], ["---"] * 5]
    for family in FAMILIES:
        cells = family.flops, family.batching, family.vllm_weights, family.commands
        rows.append([f"`{family.model_type}`", *("yes" if cell else "-" for cell in cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_docs_show_what_covers_each_family():
    page = (TESTS.parent / "docs/reference/models.md").read_text()
    assert f"\n\n{coverage_table()}\n" in page, f"put this in docs/reference/models.md:\n\n{coverage_table()}"
