"""The processors under `reuse` and `uint8_pixels`."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processing.processors import (
    VIDEO_PROCESSORS,
    assert_same,
    assert_stocks,
    collate,
    counts,
    decodes,
    has_run,
    image_processor,
    noise,
    outcome,
    patch,
    picture,
    resizes,
    size,
    start_worker,
    stock,
    video_processor,
)
from torch.utils.data import DataLoader

import accel
from accel import _store, reuse
from accel._internal import entered
from accel._pixels import StockPixels, decode_pixels
from helpers import causes, fallbacks, on_demand


@pytest.fixture(autouse=True)
def _nothing_kept():
    reuse.clear()


def test_a_later_call_processes_only_what_is_new():
    processor, videos = image_processor(), video_processor()
    runs = [
        lambda: processor([picture(0), picture(0)]),
        lambda: image_processor()([picture(1), picture(0)]),
        *[lambda: videos([noise(3, 20, 30, 3)])] * 2,
    ]
    expected = [stock(run) for run in runs]
    patch(reuse=True)
    for run, each in zip(runs, expected, strict=True):
        assert_same(run(), each)
    assert (counts(), fallbacks()) == ((3, 3), set())
    with resizes() as calls:
        for run in runs:
            run()
    assert not calls
    assert has_run("reuse")


def test_bytes_are_kept():
    patch(reuse=True)
    pixels = image_processor()(picture())["pixel_values"]
    assert accel.status().reuse.host_bytes == pixels.nbytes // 8


def edits():
    image, array, tensor = picture(0, 64, 64), noise(64, 64, 3), torch.from_numpy(noise(3, 64, 64))
    indexed = picture(mode="P")
    return {
        "a PIL image": (image, lambda _: image.putpixel((1, 1), (0, 0, 0))),
        "a palette": (indexed, lambda _: indexed.putpalette(indexed.getpalette()[::-1])),
        "an array": (array, lambda _: array[1, 1].fill(0)),
        "a tensor": (tensor, lambda _: tensor.data[0, 1, 1].add_(1)),
        "the size": (image, lambda processor: setattr(processor, "size", size(256))),
        "the patches": (image, lambda processor: setattr(processor, "patch_size", 8)),
        "the merging": (image, lambda processor: setattr(processor, "merge_size", 1)),
        "the mean": (image, lambda processor: setattr(processor, "image_mean", [0.1, 0.2, 0.3])),
    }


@pytest.mark.parametrize("edited", edits())
def test_a_change_is_noticed(edited):
    processor, (item, edit) = image_processor(), edits()[edited]
    patch(reuse=True)
    before = processor(item)
    edit(processor)
    after = processor(item)
    assert not torch.equal(after["pixel_values"], before["pixel_values"])
    assert_same(after, stock(lambda: processor(item)))


@pytest.mark.parametrize("options", [{}, {"do_rescale": False, "do_normalize": False, "temporal_patch_size": 1}])
@pytest.mark.parametrize("uint8_pixels", [False, True])
def test_the_result_is_the_callers(options, uint8_pixels):
    processor = image_processor(**options)
    patch(reuse=True, uint8_pixels=uint8_pixels)
    expected = {name: value.clone() for name, value in processor(picture()).items()}
    reuse.clear()
    for _ in range(3):
        for name, value in processor(picture()).items():
            assert torch.equal(value, expected[name])
            value.zero_()


def test_a_file_is_decoded_again_only_if_its_bytes_change(tmp_path):
    processor, path = image_processor(), tmp_path / "screen.png"
    expected = [processor(picture(seed)) for seed in (0, 1)]
    picture(0).save(path, compress_level=0)
    before = path.stat()
    patch(reuse=True)
    if not isinstance(processor.fetch_images(str(path)), torch.Tensor):
        pytest.skip("this release decodes with PIL")
    with decodes() as calls:
        processor.fetch_images(str(path)).zero_()
        assert_same(processor(str(path)), expected[0])
    assert not calls
    picture(1).save(path, compress_level=0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert_same(processor(str(path)), expected[1])
    path.unlink()
    assert_same(*[stock_or_ours(lambda: processor(str(path))) for stock_or_ours in (outcome, stock)])


def test_with_no_budget_nothing_is_kept(monkeypatch):
    processor = image_processor()
    monkeypatch.setitem(_store.budget, "host", 0)
    assert_stocks(lambda: processor([picture()] * 2), reuse=True)
    processor(picture())
    assert (counts(), accel.status().reuse.host_bytes) == ((2, 1), 0)


def test_threads_share_what_is_kept(monkeypatch):
    processor = image_processor()
    expected = [processor(picture(seed)) for seed in range(5)]
    monkeypatch.setitem(_store.budget, "host", 3 * expected[0]["pixel_values"].nbytes // 8)
    patch(reuse=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_same(processor(picture(n // 2 % 5)), expected[n // 2 % 5]), range(100)))
    assert all(counts())


@pytest.mark.parametrize("start", ["fork", on_demand("spawn")])
def test_in_a_data_loaders_worker(start):
    processor = image_processor()
    expected = dict(processor([picture(0), picture(1)]))
    patch(reuse=True)
    processor(picture(2))
    before = counts() if start == "fork" else (0, 0)
    options = {"num_workers": 1, "multiprocessing_context": start, "worker_init_fn": start_worker}
    for found, totals in DataLoader([0, 1] * 2, 2, collate_fn=functools.partial(collate, processor), **options):
        assert_same(found, expected)
        last = totals
    assert last == (before[0] + 2, 2)


@pytest.mark.on_demand
def test_a_step_of_grpo_processes_each_image_once(tmp_path):
    pytest.importorskip("trl", minversion="1.16")
    from groups.trl_jobs import run

    from documented_runs import save_checkpoint

    folder = save_checkpoint(tmp_path)
    options = {"prompts": 4, "num_generations": 8, "per_device_train_batch_size": 8, "max_steps": 1, "beta": 0.1}
    totals = run(folder, "reuse", gradient_accumulation_steps=4, **options)["status"].reuse
    assert totals.images_processed == 4
    assert totals.processor_hits >= 28


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("name", ["image", *VIDEO_PROCESSORS])
def test_uint8_pixels_decode_to_stocks(name, kept):
    processor, items, shrinks = image_processor(), [picture(0), picture(1, 40, 9), picture(0)], 8
    if name != "image":
        processor, items, shrinks = video_processor(name), [noise(3, 20, 30, 3), noise(2, 16, 16, 3)], 4
    expected = stock(lambda: processor(items))
    (key, floats), _ = expected.items()
    patch(uint8_pixels=True, reuse=kept)
    for _ in range(2):
        found = processor(items)
        assert (found[key].dtype, found[key].nbytes) == (torch.uint8, floats.nbytes // shrinks + 8 * len(floats))
        found[key] = decode_pixels(found[key], 2, 4, torch.float32)
        assert_same(found, expected)
    assert has_run("uint8_pixels")
    assert not fallbacks()
    with entered(StockPixels()):  # as vLLM's calls are
        assert_same(processor(items), expected)


@pytest.mark.parametrize(
    ("items", "settings", "cause"),
    [
        ([picture()], {"image_mean": [0.1] * 3}, "unsupported"),
        ([picture()], {"do_rescale": False, "do_normalize": False}, "unsupported"),
        ([noise(20, 30, 3), noise(20, 30, 3).astype("float32")], {}, "dtype"),
    ],
)
def test_what_bytes_cannot_stand_for_stays_stocks(items, settings, cause):
    processor = image_processor()
    assert_stocks(lambda: processor(items, **settings), uint8_pixels=True)
    assert causes("uint8_pixels") == {cause}
