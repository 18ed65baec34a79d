"""A class that is missing from the table would make `compact` or the graph fall back for a whole family."""

import family_models
import pytest

import accel
from accel._guards._modules import why_not_all_tolerated
from accel._models._families import FAMILIES

POLICIES = {"compact": "reshape", "generate": "replay"}


@pytest.mark.parametrize(
    ("model_type", "patch"), [(f.model_type, patch) for f in FAMILIES for patch in POLICIES if patch in f.patches]
)
def test_each_class_of_the_text_model_is_trusted(model_type, patch):
    model = family_models.build(model_type)
    accel.patch_all(compact=True, strict=True)
    assert why_not_all_tolerated(model.get_decoder(), POLICIES[patch]) is None


@pytest.mark.parametrize("model_type", [f.model_type for f in FAMILIES if "compact" in f.patches and f.vision])
def test_each_class_of_the_tower_is_trusted(model_type):
    """No graph holds a tower."""
    (tower,) = (module for name, module in family_models.build(model_type).named_modules() if name.endswith("visual"))
    accel.patch_all(compact=True, strict=True)
    assert why_not_all_tolerated(tower, "reshape") is None
