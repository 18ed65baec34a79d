"""The patched processors give stock's bits or stock's error, and do less work."""

import base64
import io
import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from processing.processors import (
    VIDEO_PROCESSORS,
    assert_same,
    assert_stocks,
    decodes,
    has_run,
    image_class,
    image_processor,
    noise,
    outcome,
    patch,
    picture,
    resizes,
    size,
    stock,
    transformers,
    video_processor,
)

from accel._internal import record
from accel._models.tiny_inputs import byte_level_processor
from helpers import causes, fallbacks, on_demand

MODES = ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "YCbCr", "I;16", "I", "F"]
SETTINGS = {
    "do_rescale": [False],
    "do_normalize": [False],
    "do_resize": [False],
    "do_convert_rgb": [False],
    "rescale_factor": [1 / 127.5],
    "image_mean": [[0.48145466, 0.4578275, 0.40821073], 0.3],
    "image_std": [[0.26862954, 0.26130258, 0.27577711], 0.7],
    "size": [size(64), size(600)],
    "patch_size": [1, 7, 16],
    "merge_size": [1, 3],
    "temporal_patch_size": [1, 3],
    "resample": [Image.Resampling.BILINEAR, 3],
    "input_data_format": ["channels_first", "channels_last"],
    "device": ["cpu"],
    "return_tensors": ["pt", "np"],
}
IMAGE_SETTINGS = SETTINGS | {"disable_grouping": [True, False], "max_pixels": [300], "min_pixels": [2000]}


def drawn_settings(draw, choices):
    return {name: draw.choice(choices[name]) for name in draw.sample(sorted(choices), draw.randrange(4))}


def drawn_image(draw):
    """Seeds and sides are few, so that equal images come up, and equal values in other forms."""
    seed, height, width = draw.randrange(2), draw.choice([3, 24, 24, 37]), draw.choice([4, 48, 48])
    array = noise(height, width, draw.choice([3, 3, 3, 3, 1, 4]), seed=seed)
    forms = [
        *[lambda: picture(seed, height, width), lambda: picture(seed, height, width, draw.choice(MODES))] * 4,
        lambda: array,
        lambda: array.transpose(2, 0, 1),
        lambda: np.asfortranarray(array),
        lambda: array[::2, 1:],
        lambda: draw.choice([array[..., 0], array[..., ::-1], array / 255]),
        lambda: torch.from_numpy(array),
        lambda: torch.from_numpy(array).permute(2, 0, 1),
        lambda: torch.from_numpy(array).permute(2, 0, 1).contiguous(),
        lambda: torch.from_numpy(array[..., 0]).expand(3, -1, -1),
    ]
    return draw.choice(forms)()


def drawn_video(draw):
    shape = draw.choice([1, 2, 3, 6]), draw.choice([24, 37]), 48, draw.choice([3, 3, 3, 3, 4])
    array = noise(*shape, seed=draw.randrange(2))
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    return draw.choice([array, tensor, tensor.contiguous(), tensor.float(), list(map(Image.fromarray, array))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [on_demand(seed, unless=seed == 0) for seed in range(10)])
def test_drawn_calls_give_stocks_result(seed):
    draw, runs = random.Random(seed), []
    kinds = [(image_processor(), drawn_image, IMAGE_SETTINGS)] * 4
    kinds += [(video_processor(name), drawn_video, SETTINGS) for name in VIDEO_PROCESSORS]
    for processor, item, choices in kinds * 40:
        items = draw.choices([item(draw) for _ in range(3)], k=draw.randint(1, 4))
        runs.append(lambda p=processor, items=items, s=drawn_settings(draw, choices): p(items, **s))  # noqa: B008
    expected = [outcome(run) for run in runs]
    assert sum(isinstance(each, Exception) for each in expected) < len(runs) / 2
    for options in {}, {"reuse": True}:
        patch(**options)
        for run, each in zip(runs, expected, strict=True):
            assert_same(outcome(run), each)
        assert has_run()
        assert not causes() & {"replaced", "failed"}


@pytest.mark.parametrize("threads", [1, 3])
def test_images_of_many_chunks(threads):
    processor = image_processor(patch_size=16, size=size(1 << 24))
    first, second, before = picture(0, 640, 704), picture(1, 500, 650), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_stocks(lambda: processor([first, second, first.copy(), picture()]))
    finally:
        torch.set_num_threads(before)
    assert has_run()
    assert not fallbacks()


@pytest.mark.parametrize("mode", MODES)
def test_equal_images_are_resized_once(mode):
    processor, image = image_processor(), picture(mode=mode)

    def run():
        return processor([[image, picture(1, mode=mode)], [image, picture(mode=mode)]])

    assert_stocks(run)
    with resizes() as calls:
        run()
    assert (len(calls), fallbacks()) == (2, set())


@pytest.mark.parametrize("name", VIDEO_PROCESSORS)
def test_equal_videos_are_resized_once(name):
    processor, videos = video_processor(name), [noise(3, 20, 30, 3, seed=seed) for seed in (0, 1, 0)]
    assert_stocks(lambda: processor(videos))
    with resizes() as calls:
        processor(videos)
    assert (len(calls), fallbacks()) == (2, set())


@pytest.mark.parametrize("reuse", [False, True])
def test_images_that_are_nearly_equal_stay_apart(reuse):
    processor, plain, indexed = image_processor(), picture(0, 64, 64), picture(0, 64, 64, "P")
    dotted, clear, recoloured, faint = plain.copy(), plain.copy(), indexed.copy(), indexed.copy()
    dotted.putpixel((1, 1), (1, 2, 3))
    clear.info["transparency"], faint.info["transparency"] = plain.getpixel((0, 0)), indexed.getpixel((0, 0))
    recoloured.putpalette(indexed.getpalette()[::-1])
    turned = Image.frombytes("RGB", (32, 128), plain.tobytes())
    array, other_space = np.array(plain), Image.frombytes("YCbCr", plain.size, plain.tobytes())
    images = [plain, dotted, clear, indexed, recoloured, faint, turned, other_space, array, array.transpose(1, 0, 2)]
    assert_stocks(lambda: processor([*images, np.array(dotted)]), reuse=reuse)
    assert not fallbacks()


def chat(*sources):
    parts = [{"type": "image", "image": source} for source in sources]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


@pytest.mark.parametrize("reuse", [False, True])
def test_files_as_people_save_them(tmp_path, reuse):
    processor, exif = byte_level_processor(patch_size=4), Image.Exif()
    processor.image_processor, exif[0x0112] = image_processor(), 6
    files = {
        "turned.jpg": ("RGB", {"exif": exif}),
        "print.jpg": ("CMYK", {}),
        "progressive.jpg": ("L", {"progressive": True}),
        "clear.png": ("RGBA", {}),
        "indexed.png": ("P", {"transparency": 3}),
        "deep.png": ("I;16", {}),
        "lossy.webp": ("RGB", {}),
        "still.gif": ("P", {}),
        "turned.tiff": ("RGB", {"exif": exif}),
    }
    for name, (mode, options) in files.items():
        picture(mode=mode).save(tmp_path / name, **options)
    (tmp_path / "cut off.jpg").write_bytes((tmp_path / "turned.jpg").read_bytes()[:900])
    (tmp_path / "empty.png").touch()

    def from_path(path):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template([chat(str(path)), chat(str(path))], **options)

    def opened(path):
        with Image.open(path) as first, Image.open(path) as second:
            return processor.image_processor([first, second])

    runs = [(run, path) for run in (from_path, opened) for path in [*tmp_path.iterdir(), tmp_path / "missing.png"]]
    expected = [outcome(lambda run=run, path=path: run(path)) for run, path in runs]
    patch(reuse=reuse)
    for (run, path), each in [*zip(runs, expected, strict=True)] * 2:
        assert_same(outcome(lambda run=run, path=path: run(path)), each)
    assert has_run()


def test_a_file_is_decoded_once_in_a_call(tmp_path):
    processor, path, buffer = image_processor(), str(tmp_path / "a.png"), io.BytesIO()
    picture().save(path)
    picture(1).save(buffer, "PNG")
    text = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    assert_stocks(lambda: processor([[path, text], [path, text]]))
    with decodes() as calls:
        first, second, *_ = processor.fetch_images([path, path, text, text])
    assert len(calls) == 2
    assert not np.shares_memory(np.asarray(first), np.asarray(second))


@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
@pytest.mark.parametrize(
    "name", ["_preprocess", "_prepare_image_like_inputs", "resize", "rescale_and_normalize", "normalize", "patchify"]
)
def test_a_replaced_method_runs(monkeypatch, name, where):
    if not (method := getattr(image_class(), name, None)):
        pytest.skip("this release has no such method")
    calls = []

    def replacement(*args, **kwargs):
        calls.append(None)
        return method(*args, **kwargs)

    processor = image_processor(type("Mine", (image_class(),), {}))
    expected = stock(lambda: processor(picture()))
    patch(reuse=True)
    processor(picture())
    assert not fallbacks()
    with monkeypatch.context() as changes:
        if where == "instance":
            changes.setitem(vars(processor), name, replacement.__get__(processor))
        else:
            changes.setattr(type(processor) if where == "subclass" else image_class(), name, replacement, raising=False)
        assert_same(processor(picture()), expected)
    assert (len(calls), causes("processor")) == (1, {"replaced"})


@pytest.mark.parametrize("name", ["smart_resize", "interpolate", "resize", "convert"])
def test_a_replaced_function_runs(monkeypatch, name):
    from torchvision.transforms.v2 import functional

    owners = [sys.modules[image_class().__module__], torch.nn.functional, functional, Image.Image]
    owner = next(each for each in owners if hasattr(each, name))
    processor, image, function, calls = image_processor(), picture(mode="L"), getattr(owner, name), []
    patch(reuse=True)
    expected = processor(image)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(None) or function(*args, **kwargs))
    assert_same(processor(image), expected)
    assert fallbacks("processor")
    assert calls or name == "interpolate"  # which torchvision has bound already


def test_floats_and_other_filters_fall_back():
    processor = image_processor()
    assert_stocks(lambda: processor(torch.from_numpy(noise(3, 20, 30)) / 255, do_rescale=False))
    assert fallbacks() == {("dtype", "the image")}
    assert_stocks(lambda: processor(picture(), resample=Image.Resampling.BILINEAR))
    assert ("unsupported", "resample") in fallbacks()


def test_other_models_processors_are_left_alone():
    image_processor()
    kind = transformers.CLIPImageProcessor
    other = (kind if hasattr(kind, "rescale_and_normalize") else transformers.CLIPImageProcessorFast)()
    assert_stocks(lambda: other([picture()] * 2, return_tensors="pt"), reuse=True, uint8_pixels=True)
    assert not has_run()
    assert not fallbacks()


def test_images_of_earlier_calls_are_counted_for_the_advice():
    processor = image_processor()
    patch()
    processor([picture(0), picture(0), picture(1)])
    processor([picture(1), picture(2)])
    assert record.counters["processor"] == {"images": 4, "seen_again": 1}
