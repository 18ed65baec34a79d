"""The bytes stand for stock's bits, through all that is done to them on the way, or else they raise."""

import importlib.util
import pickle

import pytest
import torch
import transformers
from pixels.forms import TABLE, assert_identical
from transformers import image_transforms, image_utils

from accel._context import entered
from accel._pixels import StockPixels, decode_pixels, encode_pixels

SIDE = 16
EVERY_BYTE = torch.arange(256, dtype=torch.uint8).view(1, SIDE, SIDE).repeat(3, 1, 1)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def by_torchvision(image, mean, std):
    kind = getattr(transformers, "Qwen2VLImageProcessorFast", transformers.Qwen2VLImageProcessor)
    return kind().rescale_and_normalize(image, True, 1 / 255, True, tuple(mean), tuple(std))


def by_pil(image, mean, std):
    layout = {"input_data_format": "channels_first"}
    rescaled = image_transforms.rescale(image.numpy(), 1 / 255, **layout)
    return torch.tensor(image_transforms.normalize(rescaled, mean, std, **layout))


def patches(frames=1, rows=6):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (rows, 3, frames, SIDE, SIDE), dtype=torch.uint8, generator=generator)


def as_stock(found):
    return ((found - 127.5) / 127.5).expand(-1, -1, 2, -1, -1).flatten(1)


def decoded(pixels, dtype=torch.float32):
    return decode_pixels(pixels, 2, SIDE, dtype)


def test_each_row_names_its_own_normalisation(target):
    ways = [by_torchvision, by_pil] if importlib.util.find_spec("torchvision") else [by_pil]
    rows, expected = [], []
    for name in ("IMAGENET_STANDARD", "OPENAI_CLIP", "IMAGENET_DEFAULT"):
        for normalise in ways:
            stock = normalise(EVERY_BYTE, getattr(image_utils, f"{name}_MEAN"), getattr(image_utils, f"{name}_STD"))
            rows.append(encode_pixels(EVERY_BYTE[None, :, None], stock.flatten(1)))
            expected.append(stock[:, None].expand(-1, 2, -1, -1).flatten())
    for dtype in FLOATS:
        assert_identical(decoded(torch.cat(rows).to(target.device), dtype).cpu(), torch.stack(expected).to(dtype))


def test_stored_rows_keep_their_meaning():
    row = torch.tensor([[0, 51, 255, 0, 255, 173, 89, 1, 222, 1, 43]])
    assert_identical(encode_pixels(row[:, :3].byte().view(1, 3, 1, 1, 1), TABLE).long(), row)
    assert_identical(decode_pixels(row, 1, 1, torch.float32), torch.tensor([[-1, -0.6, 1]]))


def test_an_image_of_1280_by_960():
    found = patches(rows=80 * 60)
    pixels = encode_pixels(found.unflatten(0, (60, 80)), TABLE)
    assert (pixels.nbytes, as_stock(found).nbytes) == (3_724_800, 29_491_200)
    assert_identical(decoded(pixels), as_stock(found))


def test_what_the_form_cannot_hold_is_refused():
    refusals = [
        encode_pixels(patches(), TABLE.nextafter(torch.tensor(2.0))),
        encode_pixels(patches(), TABLE.double()),
        encode_pixels(patches(), torch.zeros(3, 256)),
        encode_pixels(patches().float(), TABLE),
        encode_pixels(patches()[:, :1], TABLE),
    ]
    with entered(StockPixels()):
        refusals.append(encode_pixels(patches(), TABLE))
    assert [refusal[:2] for refusal in refusals] == [
        *[("unsupported", "the normalisation")] * 3,
        ("dtype", "the image"),
        ("unsupported", "the image"),
        ("not asked for", "vLLM"),
    ]


HARMLESS = {
    "split and joined": lambda pixels: torch.cat(pixels.split([2, 4])[::-1]),
    "every other row": lambda pixels: pixels[::2],
    "no rows": lambda pixels: pixels[:0],
    "pickled": lambda pixels: pickle.loads(pickle.dumps(pixels)),
    "as lists": lambda pixels: torch.tensor(pixels.tolist()),
    "stacked": lambda pixels: torch.stack([pixels, pixels]),
    "by columns": lambda pixels: pixels.T.contiguous().T,
    "zeros": torch.zeros_like,
    "padded with rows of zeros": lambda pixels: torch.nn.functional.pad(pixels, (0, 0, 0, 2)),
    "masked by rows": lambda pixels: pixels * (torch.arange(6) % 2)[:, None],
    **{str(dtype): lambda pixels, dtype=dtype: pixels.to(dtype) for dtype in [*FLOATS, torch.float64]},
}


@pytest.mark.parametrize("frames", [1, 2], ids=["image", "video"])
@pytest.mark.parametrize("change", HARMLESS.values(), ids=list(HARMLESS))
def test_it_gives_what_the_same_change_of_stocks_floats_gives(change, frames):
    pixels, stock = change(encode_pixels(patches(frames), TABLE)), change(as_stock(patches(frames)))
    before = pixels.clone()
    for dtype in FLOATS:
        assert_identical(decoded(pixels, dtype), stock.flatten(0, -2).to(dtype))
    assert_identical(pixels, before)


def with_columns(columns, change):
    def edit(pixels):
        pixels[:, columns] = change(pixels[:, columns])
        return pixels

    return edit


ALTERED = {
    "scaled": lambda pixels: pixels * 0.5,
    "doubled": lambda pixels: pixels * 2,
    "negated": lambda pixels: -pixels.float(),
    "inverted": lambda pixels: 255 - pixels,
    "shifted": lambda pixels: pixels + 1,
    "shifted by 256": lambda pixels: pixels.long() + 256,
    "with noise that bf16 rounds off most values": lambda pixels: pixels.bfloat16() + 1e-4,
    "clamped": lambda pixels: pixels.clamp(max=1),
    "mixed with other rows": lambda pixels: 0.5 * pixels + 0.5 * pixels.roll(1, 0),
    "flipped": lambda pixels: pixels.flip(1),
    "ones": torch.ones_like,
    "random": lambda pixels: torch.randn(pixels.shape),
    "not a number": lambda pixels: with_columns(5, lambda values: values * torch.nan)(pixels.float()),
    "a channel zeroed": with_columns(slice(512), torch.zeros_like),
    "a channel shifted": with_columns(slice(512), lambda values: values + 1),
    "the last columns zeroed": with_columns(slice(-8, None), torch.zeros_like),
    "another normalisation": with_columns(-2, lambda number: number + 2),
    "an unknown normalisation": with_columns(-2, lambda number: number + 200),
    "int8": lambda pixels: pixels.to(torch.int8),
    "with a gradient": lambda pixels: pixels.float().requires_grad_(),
}


@pytest.mark.parametrize("change", ALTERED.values(), ids=list(ALTERED))
def test_a_change_that_takes_them_for_normalised_raises(change):
    with pytest.raises(ValueError, match="uint8_pixels"):
        decoded(change(encode_pixels(patches(), TABLE)))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.on_demand)])
def test_compiled(backend, fullgraph):
    torch.compiler.reset()
    compiled, pixels = torch.compile(decoded, backend=backend, fullgraph=fullgraph), encode_pixels(patches(), TABLE)
    assert_identical(compiled(pixels), as_stock(patches()))
    with pytest.raises(RuntimeError if fullgraph else ValueError, match="uint8_pixels"):
        compiled(pixels + 1)


def test_without_values():
    assert decoded(encode_pixels(patches(), TABLE).to("meta")).shape == (6, 1536)
