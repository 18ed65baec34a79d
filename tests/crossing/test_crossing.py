"""Every habit of users, crossed with every family, job and option, gives stock's results.

By default each habit is played in one seeded draw of those, and `--cross=qwen3_5` plays all the cases of that family.
A case's id says what it is, so `-k saliency` picks some. Where stock raises, the case is skipped.
"""

import itertools
import random
import warnings

import crossing.tuners  # noqa: F401  (which adds its habits)
import pytest
import torch
from crossing.habits import HABITS
from crossing.scene import GENERATING, TRAINING, Scene
from pixels.forms import both_forms
from torch.utils._pytree import tree_leaves

import accel
from accel._dispatch._accuracy import full_fp32
from accel._models._families import BY_TYPE, FAMILIES
from helpers import assert_close, kernel_calls, slow_in_triton

OPTIONS = ("fused_loss", "compact", "mixed_batches", "reuse", "uint8_pixels")


def options_for(family, job, habit):
    """None, each that has an effect, and all of those."""
    names = [name for name in OPTIONS if name in family.patches or (name == "uint8_pixels" and family.vision)]
    has_no_effect = {"fused_loss": job != "train", "mixed_batches": job not in TRAINING}
    has_no_effect["reuse"] = not family.vision and job not in GENERATING
    names = tuple(name for name in names if not has_no_effect.get(name) and name != habit.without)
    return list(dict.fromkeys([(), *zip(names), names]))


def cases_of(name, families=FAMILIES):
    habit = HABITS[name]
    for family, job in itertools.product(families, habit.jobs):
        for options in options_for(family, job, habit):
            yield name, family.model_type, job, options


def drawn_case_of(name):
    """More options make a case likelier, since they leave more to go wrong."""
    cases = list(cases_of(name))
    return random.Random(name).choices(cases, [1 + 3 * len(case[-1]) for case in cases])[0]


def pytest_generate_tests(metafunc):
    if model_type := metafunc.config.option.cross:
        cases = [case for name in HABITS for case in cases_of(name, [BY_TYPE[model_type]])]
    else:
        cases = list(map(drawn_case_of, HABITS))
    metafunc.parametrize("case", cases, ids=lambda case: "-".join([*case[:-1], *case[-1]]))


def play(case, device, is_patched=False):
    name, model_type, job, options = case
    with warnings.catch_warnings(), full_fp32(torch.device(device)):
        warnings.simplefilter("ignore")
        scene = Scene(model_type, job, device, seed=str(case))
        if "uint8_pixels" in options:
            floats, as_bytes = both_forms(scene.batch)
            scene.batch = as_bytes if is_patched else floats
        if "reuse" in options:
            scene.leave_entries()
        HABITS[name].set_up(scene)
        return tree_leaves(scene.play())


@slow_in_triton
def test_like_stock(target, case, pytestconfig):
    if target.device != "cpu" and not pytestconfig.option.on_demand:
        pytest.skip("on a GPU, an NPU or their rigs, this runs on demand")
    name, _, job, options = case
    try:
        stock = play(case, target.device)
    except Exception as error:
        if name == "nothing":
            raise
        pytest.skip(f"stock raises {error!r}")

    accel.patch_all(strict=True, **dict.fromkeys(options, True))
    with kernel_calls(target.backend) as calls:
        results = play(case, target.device, is_patched=True)
    for result, expected in zip(results, stock, strict=True):
        if torch.is_tensor(expected) and expected.is_floating_point():
            assert_close(result, expected, HABITS[name].tolerance)
        else:
            assert torch.equal(result, expected) if torch.is_tensor(expected) else result == expected

    assert calls or HABITS[name].stops_all_fusion
    if name == "nothing":
        status, family = accel.status(), BY_TYPE[case[1]]
        assert bool(status.compact.shared_tokens) == ("compact" in options)
        has_hits = "reuse" in options and bool(family.vision or job in GENERATING)
        assert bool(status.reuse.encoder_hits or status.reuse.token_hits) == has_hits
        assert bool(status.decoding.eager_steps) == (job in GENERATING and "generate" in family.patches)
