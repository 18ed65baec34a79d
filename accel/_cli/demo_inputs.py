"""The demo's model and image: generated, or from the user's files."""

from pathlib import Path
from typing import Any

import torch

from accel._models import tiny_inputs, tiny_model
from accel._models._released import MODEL_TYPES
from accel._support._log import Unavailable, describe
from accel._support._runtime import require

# The least that an image's brightest value may be, and white. A darker one is more likely on some other scale.
_SCALES = [(0, 1), (16, 255), (4096, 65535)]


def random_model() -> Any:
    model = tiny_model.build(real_widths=True)
    model.set_attn_implementation("sdpa")
    return model


def checkpoint(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model and processor in a folder, or of that name on the hub."""
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise Unavailable(f"the folder {name} has no config.json")
    if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~"))):
        raise Unavailable(f"{name} is not a folder")
    source = str(path) if path.is_dir() else name
    require("torchvision")
    transformers = require("transformers")
    try:
        model_type = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
        if model_type not in MODEL_TYPES:
            raise Unavailable(f"its model type is {model_type}, and the demo needs {' or '.join(MODEL_TYPES)}")
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
            source, dtype=dtype or "auto", output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):  # transformers would go on with random ones
            raise Unavailable(f"{len(missing)} weights are missing from the checkpoint, such as {missing[0]}")
    except Exception as error:
        raise Unavailable(f"cannot load the model {name}: {describe(error)}") from error
    return model.eval(), processor


def picture(file: str | None) -> Any:
    """In RGB, upright, and on white where it is transparent."""
    if file is None:
        return tiny_inputs.generated_image()
    images, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        with images.open(Path(file).expanduser()) as opened:
            image = operations.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # a plain conversion would clip it to white, or round it to black
                image = images.fromarray(_eight_bit_grey(image))
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise Unavailable(f"cannot read the image {file}: {getattr(error, 'strerror', None) or error}") from error
    return images.alpha_composite(images.new("RGBA", image.size, "white"), image).convert("RGB")


def _eight_bit_grey(image: Any) -> Any:
    """From 16 bits, 32 bits or floats. These hold arrays of any scale, so the values must tell what white is."""
    values = require("numpy").asarray(image).astype("float64")
    darkest, brightest = values.min(), values.max()
    for least, white in _SCALES:
        if darkest >= 0 and least <= brightest <= white:
            grey = (values * (255 / white)).round().astype("uint8")
            grey[values == image.info.get("transparency", -1)] = 255
            return grey
    raise ValueError(
        f"its pixel values run from {darkest:g} to {brightest:g}, so the value of white is unclear. "
        "Scale them so that black is 0 and white is 1, 255 or 65535"
    )
