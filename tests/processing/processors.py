"""The real processors, made-up images, and the comparison with stock."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import accel

pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
SMALL = {"patch_size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
VIDEO_PROCESSORS = ["Qwen3VLVideoProcessor", "Qwen2VLVideoProcessor"]


def image_class():
    kind = transformers.Qwen2VLImageProcessor
    return kind if hasattr(kind, "rescale_and_normalize") else transformers.Qwen2VLImageProcessorFast


def size(most=4096):
    return {"shortest_edge": 64, "longest_edge": most}


def image_processor(kind=None, **settings):
    return (kind or image_class())(**SMALL | {"size": size()} | settings)


def video_processor(name=VIDEO_PROCESSORS[0], **settings):
    return getattr(transformers, name)(**SMALL | {"size": size(), "do_sample_frames": False} | settings)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def picture(seed=0, height=21, width=35, mode="RGB"):
    if mode in ("I;16", "I", "F"):
        dtype = {"I;16": np.uint16, "I": np.int32, "F": np.float32}[mode]
        return Image.fromarray(noise(height, width, seed=seed).astype(dtype) * 2)
    image = Image.fromarray(noise(height, width, 4, seed=seed))
    return (image if "A" in mode else image.convert("RGB")).convert(mode)


def outcome(run):
    try:
        return run()
    except Exception as error:
        return error


def assert_same(found, expected):
    if isinstance(expected, Exception):
        assert (type(found), str(found)) == (type(expected), str(expected))
        return
    if isinstance(found, Exception):
        raise found
    assert (type(found), list(found)) == (type(expected), list(expected))
    for name in expected:
        assert type(found[name]) is type(expected[name])
        ours, stocks = torch.as_tensor(found[name]), torch.as_tensor(expected[name])
        assert (ours.dtype, ours.shape, ours.stride()) == (stocks.dtype, stocks.shape, stocks.stride())
        assert torch.equal(ours.view(torch.uint8), stocks.view(torch.uint8))


def patch(**options):
    accel.patch_all(only="processor", strict=True, **options)


def stock(run):
    accel.unpatch_all()
    return outcome(run)


def assert_stocks(run, **options):
    """Leaves the patch on."""
    expected = stock(run)
    patch(**options)
    assert_same(outcome(run), expected)


def has_run(name="processor"):
    return any(each.has_run for each in accel.status().patches if each.name == name)


def counts():
    """The images processed, and the hits."""
    reuse = accel.status().reuse
    return reuse.images_processed, reuse.processor_hits


@contextlib.contextmanager
def calls_of(*names):
    """Lists the calls of the functions of those names. It replaces none, which the guards would notice."""
    calls, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code.co_name in names and calls.append(None))
    try:
        yield calls
    finally:
        sys.setprofile(before)


def resizes():
    return calls_of("resize_image")


def decodes():
    return calls_of("load_image", "load_image_as_tensor")


def collate(processor, seeds):
    """Here, because a spawned worker cannot import a test's module."""
    return dict(processor([picture(seed) for seed in seeds])), counts()


def start_worker(_):
    if not has_run():  # a spawned process starts unpatched
        patch(reuse=True)
