import re

import numpy
import pytest
import torch
from PIL import Image

import accel
from accel._cli import demo_inputs, demo_jobs, main
from accel._models import tiny_inputs, tiny_model
from accel._models._released import MODEL_TYPES
from accel._support._text import printable
from helpers import assert_close, kernel_calls, on_demand
from shared_batches import saving


@pytest.fixture(params=MODEL_TYPES[:1])
def checkpoint(request, tmp_path):
    folder = tmp_path / "checkpoint"
    tiny_model.build(request.param).save_pretrained(folder)
    tiny_inputs.byte_level_processor(patch_size=4).save_pretrained(folder)
    return folder


def failure(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("real_widths", [False, on_demand(True)])
def test_with_no_checkpoint(capsys, monkeypatch, real_widths):
    pytest.importorskip("peft")
    monkeypatch.setattr("accel._cli.demo_jobs._MOST_ROUNDS", 1)
    if not real_widths:
        monkeypatch.setattr(demo_inputs, "random_model", tiny_model.build)
        processor = tiny_inputs.byte_level_processor(patch_size=4)
        monkeypatch.setattr(tiny_inputs, "byte_level_processor", lambda: processor)
    with kernel_calls("cpu") as calls, saving() as saved:
        assert main(["demo", "--device", "cpu", "--max-new-tokens", "4"]) == 0
    out = capsys.readouterr().out
    assert set(calls) >= {"add_rms_norm", "add_layer_norm", "swiglu", "decode_attention", "lora_linear"}
    assert saved.shared_tokens > saved.tokens / 2
    assert accel.status().reuse.encoder_hits >= 1 + 2 + 3
    assert "RANDOM weights" in out
    assert "accel gave the same results as stock" in out
    assert re.findall(r"\[(\d)/4\]", out) == ["1", "2", "3", "4"]
    rows = re.findall(r"^  (\w+).*? [\d.]+ s +[\d.]+ s +[\d.]+x .* (\S+) in (\w+)", out, re.MULTILINE)
    compared = [("generate", "logits"), ("chat", "logits"), ("GRPO", "gradients"), ("LoRA", "gradients")]
    assert [(job, of) for job, _, of in rows] == compared
    assert all(0 < float(difference) < 1e-4 for _, difference, _ in rows)


@pytest.mark.parametrize(("wrong", "shown"), [(1.01, "1.0e-02"), (torch.nan, "nan")])
def test_a_wrong_result_is_a_failure_with_a_reason(monkeypatch, capsys, wrong, shown):
    results = iter([1.0, 1.0, wrong])
    job = demo_jobs.Job("job", {}, "logits", lambda rows: torch.tensor([next(results)]))
    monkeypatch.setattr(demo_jobs, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(demo_jobs, "jobs", lambda *_: [job])
    monkeypatch.setattr(demo_inputs, "random_model", tiny_model.build)
    assert main(["demo", "--device", "cpu"]) == 1
    err = capsys.readouterr().err
    assert f"""the logits of "job" differ from stock by {shown}, and the limit in fp32 is 1e-04""" in err


@pytest.mark.rig("cuda")
def test_jobs_are_timed_with_tf32_and_compared_without(monkeypatch):
    monkeypatch.setattr(demo_jobs, "_MOST_ROUNDS", 1)
    embed, allowed = tiny_model.build().model.visual.patch_embed.cuda(), []

    def run(rows):
        allowed.append(torch.backends.cudnn.allow_tf32)
        return embed(tiny_model.batch("cuda")["pixel_values"]).detach()

    job = demo_jobs.Job("job", {}, "embeddings", run)
    stock, patched = demo_jobs.measure(job, torch.device("cuda", 0), torch.float32)
    assert_close(patched.result, stock.result)
    assert allowed == [True, True, True, False, False]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("checkpoint", [MODEL_TYPES[0], *map(on_demand, MODEL_TYPES[1:2])], indirect=True)
def test_a_checkpoint_gives_stocks_answer(checkpoint, tmp_path, capsys):
    file = tmp_path / "image.png"
    demo_inputs.picture(None).resize((48, 32)).save(file)
    model, processor = demo_inputs.checkpoint(str(checkpoint), None)
    text = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>¿Qué?<|im_end|>\n<|im_start|>assistant\n"
    inputs = processor(text=[text], images=[Image.open(file)], return_tensors="pt")
    assert (inputs.input_ids == tiny_model.IMAGE).sum() == 24
    answer = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs.input_ids.shape[1] :]

    arguments = [
        "--model",
        checkpoint,
        "--image",
        file,
        "--prompt",
        "¿Qué?",
        "--max-new-tokens",
        5,
        "--device",
        "cpu",
    ]
    assert main(["demo", *map(str, arguments)]) == 0
    expected = printable(processor.decode(answer, skip_special_tokens=True), keep="\n\t")
    assert capsys.readouterr().out.endswith(f"Answer, generated with accel\n{expected}\n")


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "png", (127, 127, 127)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("L", 90, "png", (90, 90, 90)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("RGB", (0, 0, 255), "gif", (0, 0, 255)),
    ],
)
def test_ordinary_images(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"image.{suffix}")
    image = demo_inputs.picture(str(tmp_path / f"image.{suffix}"))
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        *[("float32", white, "tiff") for white in (1, 255, 65535)],
        *[(dtype, white, "tiff") for dtype in ("int32", "uint16", ">u2") for white in (255, 65535)],
        ("uint16", 255, "png"),
        ("int32", 65535, "pgm"),
    ],
)
def test_deep_grey_on_each_usual_scale(tmp_path, dtype, white, suffix):
    ramp = numpy.arange(0, 256, 5)[None]
    Image.fromarray((ramp * white / 255).astype(dtype)).save(tmp_path / f"ramp.{suffix}")
    assert (numpy.asarray(demo_inputs.picture(str(tmp_path / f"ramp.{suffix}"))) == ramp[..., None]).all()


def test_a_transparent_level_of_16_bits_is_white(tmp_path):
    Image.fromarray(numpy.array([[0, 100, 90 * 257]], "uint16")).save(tmp_path / "grey.png", transparency=100)
    assert numpy.asarray(demo_inputs.picture(str(tmp_path / "grey.png")))[0, :, 0].tolist() == [0, 255, 90]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", (-1, 1)),
        ("float32", (0, 1.5)),
        ("float32", (0, numpy.nan)),
        ("int32", (0, 10**6)),
        ("uint16", (0, 1023)),
    ],
)
def test_deep_grey_on_an_unknown_scale_is_refused(tmp_path, capsys, dtype, values):
    Image.fromarray(numpy.array([values], dtype)).save(tmp_path / "grey.tiff")
    assert re.search(
        "grey.tiff: its pixel values run from .* Scale them", failure(capsys, "--image", tmp_path / "grey.tiff")
    )


def test_a_photograph_is_turned_upright(tmp_path):
    sideways, exif = Image.new("RGB", (32, 16)), Image.Exif()
    sideways.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # to be turned clockwise
    sideways.save(tmp_path / "photo.jpg", exif=exif)
    image = demo_inputs.picture(str(tmp_path / "photo.jpg"))
    assert image.size == (16, 32)
    assert image.getpixel((8, 4)) == (255, 255, 255)


def test_bad_images(tmp_path, capsys, checkpoint):
    (tmp_path / "text.png").write_text("not an image")
    demo_inputs.picture(None).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:900])
    causes = {
        "absent.png": "No such file",
        "text.png": "cannot identify",
        "cut.png": "truncated",
        "": "directory",
    }
    for name, cause in causes.items():
        message = failure(capsys, "--image", tmp_path / name)
        assert f"cannot read the image {tmp_path / name}" in message
        assert cause in message
    Image.new("RGB", (900, 2)).save(tmp_path / "line.png")
    assert "aspect ratio" in failure(capsys, "--model", checkpoint, "--image", tmp_path / "line.png")


def test_bad_checkpoints(tmp_path, capsys, checkpoint):
    from safetensors.torch import load_file, save_file

    assert "is not a folder" in failure(capsys, "--model", tmp_path / "absent")
    assert "has no config.json" in failure(capsys, "--model", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "its model type is llama" in failure(capsys, "--model", tmp_path)

    file = checkpoint / "model.safetensors"
    weights = {name: torch.clone(weight) for name, weight in load_file(file).items() if "q_norm" not in name}
    save_file(weights, file, {"format": "pt"})
    assert "2 weights are missing" in failure(capsys, "--model", checkpoint)
    file.write_bytes(file.read_bytes()[:999])
    assert f"cannot load the model {checkpoint}" in failure(capsys, "--model", checkpoint)
