"""The patch `position_ids`, and `accel.batching.position_ids`, against stock's `get_rope_index`."""

import copy
import functools
import inspect

import media
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from media import padded, sample
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import accel
from accel._models import tiny_model
from accel._models._building import transformers_release
from accel._models._released import MODEL_TYPES
from accel.batching import pack, position_ids
from helpers import fallbacks

sides = st.sampled_from(["left", "right"])
LONG = [("text", 300), ("clip", (3, 4, 2, 2 / 1.97), 130), ("text", 9)]
runs_omni_on_video = pytest.mark.skipif(transformers_release() == (5, 0), reason="stock's Omni fails on a video")


@functools.cache
def body(model_type="qwen3_vl"):
    model = media.thinker() if model_type == "omni" else tiny_model.build(model_type)
    return model.model if hasattr(model.model, "get_rope_index") else model


def rope_index(model, batch, **more):
    if "use_audio_in_video" in more:
        frames = batch["feature_attention_mask"].sum(1) if "feature_attention_mask" in batch else None
        batch = batch | more | {"audio_seqlens": frames, "second_per_grids": batch.get("video_second_per_grid")}
    wanted = inspect.signature(model.get_rope_index).parameters
    return model.get_rope_index(**{key: value for key, value in batch.items() if key in wanted})


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_against_stock(model, parts, as_stock_takes_it=dict, **more):
    cases = []

    @settings(max_examples=60)
    @given(st.lists(parts, min_size=1, max_size=3), sides)
    @example([[("text", 2), ("image", 2, 6)], [("text", 1)]], "left")
    def collect(mix, side):
        batch = padded([sample(*parts) for parts in mix], side)
        before, stock = copy.deepcopy(batch), rope_index(model, as_stock_takes_it(batch), **more)
        assert_equal(position_ids(model.config, batch), stock[0] * batch["attention_mask"])
        assert_equal(batch, before)
        cases.append((as_stock_takes_it(batch), stock))

    collect()
    accel.patch_all(only=["position_ids"], strict=True)
    for batch, stock in cases:  # patching once, as it costs more than all the examples
        before = copy.deepcopy(batch)
        assert_equal(rope_index(model, batch, **more), stock)
        assert_equal(batch, before)
    assert not fallbacks()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_images_video_and_padding(model_type):
    check_against_stock(body(model_type), media.vl_parts, media.for_stock)


@pytest.mark.parametrize("sound", [False, True], ids=["silent video", "audio in video"])
def test_omni(sound):
    check_against_stock(body("omni"), media.sound_parts if sound else media.silent_parts, use_audio_in_video=sound)


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("model_type", ["qwen3_vl", "omni"])
def test_the_work_does_not_grow_with_a_video(model_type):
    def calls(slices):
        if model_type == "omni":
            batch, more = sample(("clip", (slices, 4, 4, 1.0), 100 * slices)), {"use_audio_in_video": True}
        else:
            batch, more = media.for_stock(sample(("video", slices, 4, 4))), {}
        with Calls() as mode:
            rope_index(body(model_type), batch, **more)
        return mode.count

    body(model_type)
    assert calls(20) > 4 * calls(2)
    accel.patch_all(only=["position_ids"], strict=True)
    assert calls(20) == calls(2)


@pytest.mark.parametrize("form", [torch.Tensor.numpy, list])
def test_grids_that_are_not_tensors_are_left_to_stock(form):
    batch = media.for_stock(sample(("text", 2), ("image", 2, 4), ("text", 1)))
    batch["image_grid_thw"] = form(batch["image_grid_thw"])
    stock = rope_index(body(), batch)
    accel.patch_all(only=["position_ids"], strict=True)
    assert all(map(torch.equal, rope_index(body(), batch), stock))
    assert fallbacks("position_ids") == {("unsupported", "an argument of get_rope_index")}


def test_what_does_not_pair_off_is_left_to_stock():
    spare = {"image_grid_thw": torch.tensor([[1, 2, 4], [1, 2, 2]])}
    image, sound = sample(("text", 2), ("image", 2, 4)) | spare, sample(("text", 1), ("image", 2, 2), LONG[1])
    calls = [
        lambda: rope_index(body(), media.for_stock(image)),
        lambda: rope_index(body("omni"), image, use_audio_in_video=False),
        lambda: rope_index(body("omni"), sound, use_audio_in_video=False),
    ]
    stock = [call() for call in calls]
    accel.patch_all(only=["position_ids"], strict=True)
    assert_equal([call() for call in calls], stock)
    assert fallbacks() == {("unsupported", "the placeholders and the grids"), ("unsupported", "the videos")}


@pytest.mark.parametrize(
    ("model_type", "part", "change", "message"),
    [
        ("qwen3_vl", ("image", 4, 6), {"image_grid_thw": [[1, 4, 4]]}, "sample 1 has 6 image placeholders.* makes 4"),
        ("qwen3_vl", ("video", 2, 2, 4), {"video_grid_thw": [[1, 2, 4]]}, "sample 1 has 2 video .* makes 0"),
        ("qwen3_vl", ("text", 2), {"attention_mask": [[1, 1], [0, 0]]}, "sample 1 has no tokens"),
        ("qwen3_vl", ("text", 2), {"input_ids": [1, 2]}, r"must both be \[samples, tokens\]"),
        ("omni", ("image", 4, 6), {"image_grid_thw": [[1, 4, 4]]}, "sample 1 has 6 image placeholders.* make 4"),
        ("omni", ("audio", 100), {"feature_attention_mask": [[1] * 9]}, "sample 1 has 13 audio placeholders.* make 2"),
        (
            "omni",
            ("clip", (1, 2, 2, 1.0)),
            {"video_second_per_grid": None},
            "1 videos, but video_second_per_grid has 0",
        ),
        ("omni", ("text", 2), {"input_ids": [[1, 2], [media.AUDIO, 2]]}, "sample 1 has audio placeholders without"),
    ],
)
def test_a_bad_sample_is_named(model_type, part, change, message):
    with pytest.raises(ValueError, match=message):
        position_ids(body(model_type).config, padded([sample(("text", 2)), sample(part)], "left") | change)


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Real FSDP2 in bf16, on one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)

    def sharded(text_as_a_unit=False):
        model, seen = media.thinker(), []
        text = getattr(model.model, "language_model", model.model)
        text.rotary_emb.register_forward_pre_hook(lambda module, args: seen.append(args[1]))
        for unit in [*text.layers, *[text.embed_tokens, text] * text_as_a_unit, model]:
            fully_shard(unit, mesh=init_device_mesh("cpu", (1,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return model, seen

    yield sharded
    distributed.destroy_process_group()


@runs_omni_on_video
def test_omni_ids_from_a_worker_pass_through_fsdp2_unrounded(shard):
    (model, seen), inputs = shard(), sample(("text", 300), ("clip", (3, 4, 2, 2 / 1.97)), ("text", 9))
    exact, _ = rope_index(body("omni"), inputs, use_audio_in_video=False)
    model(**inputs, position_ids=exact)
    assert not torch.equal(seen.pop().float(), exact), "stock rounds them"

    model(**inputs, position_ids=position_ids(model.config, inputs))
    assert_equal(seen.pop(), exact)
    (batch,) = DataLoader([inputs] * 2, 2, num_workers=1, collate_fn=functools.partial(pack, config=model.config))
    model(**copy.deepcopy(batch)).loss.backward()
    assert_equal(seen.pop(), torch.cat([exact, exact], -1))


@runs_omni_on_video
def test_patched_omni_keeps_its_own_ids_and_refuses_rounded_ones(shard, caplog):
    (model, seen), inputs = shard(text_as_a_unit=True), sample(("text", 300), ("clip", (3, 2, 2, 0.5)))
    exact, _ = rope_index(body("omni"), inputs, use_audio_in_video=False)
    accel.patch_all(only=["position_ids"], strict=True)
    model(**inputs)
    assert_equal(seen.pop(), exact)
    assert "video_second_per_grid arrived as torch.bfloat16" in caplog.text
    with pytest.raises(ValueError, match=r"position_ids arrived as torch\.bfloat16"):
        model(**inputs, position_ids=exact)
    accel.unpatch_all()
    shard()[0](**inputs, position_ids=exact)
    assert type(rope_index(body("omni"), inputs, use_audio_in_video=False)[0]) is torch.Tensor


@runs_omni_on_video
def test_omni_generates_as_stock_does():
    model, inputs = media.thinker(), sample(("text", 2), LONG[1], ("text", 2))
    del inputs["labels"]

    def logits():
        options = {"use_audio_in_video": True, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs, **options, max_new_tokens=3, do_sample=False).logits

    stock = logits()
    accel.patch_all(only=["position_ids"], strict=True)
    assert_equal(logits(), stock)
    assert not fallbacks()


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="its compiler cannot slice a tensor subclass")
def test_omni_ids_can_enter_a_compiled_graph():
    ids = position_ids(body("omni").config, sample(*LONG))
    assert_equal(torch.compile(lambda ids: ids[1:] * 2, backend="aot_eager", fullgraph=True)(ids), ids[1:] * 2)
