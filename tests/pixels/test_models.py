"""A patched model gives for the bytes what stock gives for its floats, and an unpatched one raises."""

import copy

import family_models
import pytest
import torch
from media import sample
from pixels.forms import FRAMES, TABLE, assert_identical, both_forms, changed

import accel
from accel._models import tiny_model
from accel._models._families import FAMILIES
from accel._pixels import encode_pixels
from accel.batching import pack
from helpers import assert_close, fallbacks, on_demand
from shared_batches import GROUP, batch_of

IN_CI = ("qwen3_vl", "qwen2_5_vl")
each_family = pytest.mark.parametrize(
    "model_type",
    [on_demand(family.model_type, unless=family.model_type in IN_CI) for family in FAMILIES if family.vision],
)
FLOATS, BYTES = both_forms(tiny_model.batch())


@pytest.fixture
def model():
    return family_models.build("qwen3_vl")


def only_bytes():
    accel.patch_all(only="uint8_pixels", uint8_pixels=True, strict=True)


def tower_of(model):
    return next(module.visual for module in model.modules() if "visual" in module._modules)


@torch.no_grad()
def logits(model, batch):
    return model(**batch).logits[batch["attention_mask"].bool()]


@each_family
def test_stocks_bits(model_type):
    model, (floats, encoded) = family_models.build(model_type), both_forms(family_models.batch(model_type))
    expected = tiny_model.train_and_generate(model, floats)
    only_bytes()
    assert_identical(tiny_model.train_and_generate(model, encoded), expected)
    assert_identical(tiny_model.train(model, floats)["loss"], expected["loss"])
    assert any(patch.has_run for patch in accel.status().patches if patch.name == "uint8_pixels")
    assert not fallbacks()


@pytest.mark.parametrize("options", [{}, {"mixed_batches": True, "compact": True}], ids=["default", "options"])
def test_beside_the_other_patches(model, target, options):
    model.to(target.device)
    floats, encoded = both_forms(tiny_model.batch(target.device))
    accel.patch_all(strict=True, **options)
    expected = tiny_model.train_and_generate(model, floats)
    accel.patch_all(strict=True, uint8_pixels=True, **options)
    assert_close(tiny_model.train_and_generate(model, encoded), expected)
    assert_close(tiny_model.train(model, encoded | {"pixel_values": floats["pixel_values"]})["loss"], expected["loss"])


def test_compact_finds_the_equal_images(model):
    floats, encoded = both_forms(batch_of(GROUP, [1, 2, 0], "cpu"))
    expected = tiny_model.train(model, floats)
    accel.patch_all(strict=True, uint8_pixels=True, compact=True)
    assert_close(tiny_model.train(model, encoded), expected, 1e-4)
    assert accel.status().compact.shared_patches
    assert not fallbacks("compact")


def test_reuse_finds_the_images_by_their_bytes(model):
    expected = logits(model, FLOATS)
    accel.patch_all(strict=True, uint8_pixels=True, reuse=True)
    for _ in range(2):
        assert_close(logits(model, BYTES), expected)
    assert accel.status().reuse.encoder_hits == accel.status().reuse.images_encoded > 0
    with pytest.raises(ValueError, match="uint8_pixels"):
        logits(model, changed(BYTES, lambda pixels: pixels + 1))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_a_cast_rounds_as_it_does_in_stock(model, weights):
    casts = [lambda pixels, dtype=dtype: pixels.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    model.to(weights)
    expected = [logits(model, changed(FLOATS, cast)) for cast in casts]
    only_bytes()
    assert_identical([logits(model, changed(BYTES, cast)) for cast in casts], expected)
    assert_identical([logits(model, BYTES), logits(model, changed(BYTES, torch.Tensor.long))], expected[:1] * 2)


def test_the_vision_encoder_is_given_bytes(model, monkeypatch):
    only_bytes()
    kind, given = type(tower_of(model)), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, **options: given.append(x) or forward(self, x, **options))
    logits(model.bfloat16(), BYTES)
    assert_identical(given, [BYTES[name] for name in FRAMES])


@pytest.mark.parametrize("path", ["", "patch_embed", "patch_embed.proj"])
def test_a_hook_reads_and_changes_stocks_floats(model, path):
    seen = []
    tower_of(model).get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0]) or args[0] * 2)
    expected = logits(model.bfloat16(), FLOATS)
    only_bytes()
    assert_identical(logits(model, BYTES), expected)
    assert_identical(seen[2:], seen[:2])


def test_altered_pixels_raise(model):
    accel.patch_all(uint8_pixels=True)
    for change in (lambda pixels: pixels + 0.01, lambda pixels: pixels.float().requires_grad_()):
        with pytest.raises(ValueError, match="uint8_pixels"):
            model(**changed(BYTES, change))


def test_one_host_sync_for_each_call_of_the_vision_encoder(model):
    accel.patch_all(uint8_pixels=True)
    assert family_models.host_syncs(model, BYTES) == family_models.host_syncs(model, FLOATS) + 2


@pytest.mark.on_demand
@pytest.mark.parametrize("part", ["model", "vision encoder"])
def test_compiled(model, part):
    expected = logits(model, FLOATS)
    accel.patch_all(uint8_pixels=True)
    (model if part == "model" else tower_of(model)).compile(backend="eager")
    assert_close(logits(model, BYTES), expected)
    with pytest.raises(ValueError, match="uint8_pixels"):
        logits(model, changed(BYTES, lambda pixels: pixels + 1))


@each_family
@pytest.mark.parametrize("side", [14, 16])
def test_without_the_option_every_count_of_patches_raises(model_type, side):
    """Most counts fail the patch embedding's reshape. These are the first that pass it, with other numbers of rows."""
    config = copy.deepcopy(family_models.config(model_type).vision_config)
    config.patch_size, config.window_size = side, 8 * side
    tower = type(tower_of(family_models.build(model_type)))._from_config(config)
    for frames in (1, 2):
        width = 3 * frames * side**2 + 8
        counts = [count for count in range(4, 1200, 4) if count * width % (6 * side**2) == 0]
        for count in [4, *counts[:2]]:
            pixels = encode_pixels(torch.ones(count, 3, frames, side, side, dtype=torch.uint8), TABLE)
            for patch in (accel.unpatch_all, accel.patch_all) if count in counts[:1] else (accel.unpatch_all,):
                patch()
                with pytest.raises((RuntimeError, IndexError, ValueError)), torch.no_grad():
                    tower(pixels.float(), grid_thw=torch.tensor([[1, 2, count // 2]]))


def test_pack_gives_bytes_again_after_a_data_set(model):
    datasets = pytest.importorskip("datasets")
    parts = [[("text", 2), ("image", 2, 4), ("video", 2, 2, 2)], [("image", 4, 2), ("video", 1, 2, 2), ("text", 3)]]
    floats, encoded = zip(*(both_forms(sample(*each, seed=seed)) for seed, each in enumerate(parts)), strict=True)
    stored = datasets.Dataset.from_list([{key: value.tolist() for key, value in each.items()} for each in encoded])
    packed = pack(stored.with_format("torch"), model.config)
    assert [packed[name].dtype for name in FRAMES] == [torch.uint8] * 2
    accel.patch_all(uint8_pixels=True)
    assert_identical(model(**packed).loss, model(**pack(floats, model.config)).loss)
