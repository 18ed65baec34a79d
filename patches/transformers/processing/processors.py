"""Lead the processors' calls to `Call`, while all the code that it skips or reorders is stock."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import HOST, Draws, Name, Probe, Results, SkippedCode, contains, is_on, locate, note_run
from accel.patches.transformers.processing import files
from accel.patches.transformers.processing.call import Call, converter_of, grids_of, stop_if_asked
from accel.patches.transformers.processing.contents import Content
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, reroute, rewrite

_OPTIONS = "reuse", "uint8_pixels"
_PREPARE = "_prepare_image_like_inputs"
_OUTPUTS = {False: ("pixel_values", "image_grid_thw"), True: ("pixel_values_videos", "video_grid_thw")}
_ORIENTATION = 0x0112  # in EXIF


class _Covered:
    """A class of processor, with the guards of its code."""

    def __init__(self, module: ModuleType, kind: Any, is_video: bool) -> None:
        self.module, self.kind, self.is_video = module, kind, is_video
        entries = ["_preprocess"] if is_video else ["_preprocess", converter_of(kind)]
        self.methods = {name: getattr(kind, name) for name in entries}
        if not is_video:  # it leads on to the decoders, which still run, so it is only compared
            self.methods[_PREPARE] = locate(*_place_of(kind, _PREPARE))
        # The guard cannot follow `super()`, nor a call into another package.
        beyond: list[Name] = [(base, "resize") for base in kind.__mro__ if "resize" in vars(base)]
        beyond += [(torch.nn.functional, "interpolate")]
        self.code = SkippedCode("transformers", *((kind, name) for name in entries), *beyond)
        self.probe = Probe(f"{kind.__name__}._preprocess", self._both)

    def process(self, processor: Any, items: Any, settings: Any, conversion: Mapping[str, Any] | None) -> Any:
        """Stock's result, or None if stock has to make it."""
        call = Call(processor, settings, conversion, self.module.__name__)
        refusal = self._why_not_stock(processor) or call.why_not_the_settings()
        if not (refusal := refusal or self.probe.why_not(HOST, None, call)):
            items = items if self.is_video else processor._prepare_images_structure(items)
            if not len(items):
                return None
            outputs = call.outputs(items)
            if not isinstance(outputs, Refusal):
                note_run("processor", self.module.__name__)
                return self.module.BatchFeature(self._named(*outputs), tensor_type=settings.get("return_tensors"))
            refusal = outputs
        for name in filter(is_on, ("processor", *_OPTIONS)):
            note_refusal(name, refusal)
        return None

    def _named(self, pixels: Tensor, grids: Tensor) -> dict[str, Tensor]:
        return dict(zip(_OUTPUTS[self.is_video], (pixels, grids), strict=True))

    def _why_not_stock(self, processor: Any) -> Refusal | None:
        for name, function in self.methods.items():
            method = getattr(processor, name)
            if getattr(method, "__func__", None) is not function or method.__self__ is not processor:
                return Refusal("replaced", f"{type(processor).__name__}.{name}", "has been replaced")
        return self.code.why_not_stock(processor)

    def _both(self, draws: Draws, first: Call) -> tuple[Results, Results]:
        """Ours and stock's, with settings of the probe's own, so that the caller's mistakes cannot fail it."""
        from PIL import Image

        image_utils = sys.modules["transformers.image_utils"]
        settings = {
            **first.settings,
            **{"do_resize": True, "size": image_utils.SizeDict(shortest_edge=64, longest_edge=4096)},
            **{"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True},
            **{"image_mean": (0.4, 0.5, 0.6), "image_std": (0.3, 0.2, 0.1), "return_tensors": None},
            **{"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2},
        }
        for name in {"resample", "interpolation"} & settings.keys():
            filters = image_utils.PILImageResampling if name == "resample" else image_utils.InterpolationMode
            settings[name] = filters.BICUBIC
        processor, frames = first.processor, draws.integers(256, 3, 3, 19, 27).to(torch.uint8)
        call = dataclasses.replace(first, settings=settings)
        if self.is_video:
            items: list[Any] = [frames]
            tensors = items
        else:
            array = frames[0].permute(1, 2, 0).contiguous().numpy()
            picture, exif = Image.fromarray(array), Image.Exif()
            exif[_ORIENTATION] = 6  # which stock ignores here, and so do the keys under `reuse`
            picture.info["exif"] = exif.tobytes()
            items, conversion = [picture, array, frames[1]], {"do_convert_rgb": True}
            call = dataclasses.replace(call, conversion=conversion)
            tensors = getattr(processor, _PREPARE)(items, **conversion)
        parts: list[Any] = [call.patches(Content(item)) for item in items]
        order = range(len(parts))
        ours = self._named(call.widened(parts, order), grids_of(parts, order))
        return _bits(ours), _bits(processor._preprocess(tensors, **settings))


def _bits(results: Mapping[str, Tensor]) -> Results:
    """A probe allows floats some error."""
    return {name: each.view(torch.int32) if each.is_floating_point() else each for name, each in results.items()}


# The calls that are rerouted are made by the base classes of all processors.
_covered: dict[type, _Covered] = {}


def _owner_of(method: Any) -> tuple[Any, _Covered | None]:
    processor = getattr(method, "__self__", None)
    return processor, next(filter(None, map(_covered.get, type(processor).__mro__)), None)


class _Unprepared(NamedTuple):
    """Passes from one statement to the next, so that only the images which have to be processed are converted."""

    prepare: Callable[..., Any]
    images: Any
    options: Mapping[str, Any]


def _put_off(prepare: Callable[..., Any], images: Any, **options: Any) -> Any:
    if is_dynamo_compiling() or not _owner_of(prepare)[1] or "expected_ndims" in options:
        return prepare(images, **options)
    return _Unprepared(prepare, images, options)


def _preprocess_images(preprocess: Callable[..., Any], images: Any, *args: Any, **settings: Any) -> Any:
    if isinstance(images, _Unprepared):
        prepare, images, options = images
        processor, covered = _owner_of(prepare)
        if covered and not args and (result := covered.process(processor, images, settings, options)):
            return result
        images = prepare(images, **options)
    return preprocess(images, *args, **settings)


def _preprocess_videos(preprocess: Callable[..., Any], videos: Any, **settings: Any) -> Any:
    processor, covered = (None, None) if is_dynamo_compiling() else _owner_of(preprocess)
    return (covered and covered.process(processor, videos, settings, None)) or preprocess(videos=videos, **settings)


def _place_of(kind: type, name: str) -> tuple[ModuleType, str]:
    """The module and path of a method, which releases define in different base classes."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
    return sys.modules[owner.__module__], f"{owner.__name__}.{name}"


def _require(where: tuple[ModuleType, str], pattern: str) -> None:
    if not contains(*where, pattern):
        raise Unavailable(Refusal("replaced", where[1], "does not call `_preprocess` in the way that accel knows"))


def _cover(module: ModuleType, kind: type, is_video: bool) -> None:
    _covered[kind] = _Covered(module, kind, is_video)
    noun = "videos" if is_video else "images"
    rewrite(
        module,
        f"{kind.__name__}._preprocess",
        pattern=f"RESIZED = reorder_{noun}(resized_{noun}_grouped, __)",
        template="...\nstop_if_asked(kwargs, RESIZED)",
        helpers={"stop_if_asked": stop_if_asked},
    )


def _patch_videos(name: str, module: ModuleType) -> None:
    kind = getattr(module, name)
    _cover(module, kind, is_video=True)
    where = _place_of(kind, "preprocess")
    _require(where, "__ = self._preprocess(videos=videos, **kwargs)")
    reroute(*where, {"self._preprocess(**)": _preprocess_videos})


def _patch_images(name: str, module: ModuleType) -> None:
    kind = vars(module).get(name)
    if not (kind and kind.__module__ == module.__name__ and hasattr(kind, "rescale_and_normalize")):
        raise Unavailable(
            Refusal(
                "absent",
                "the image processor on torchvision",
                "is defined in another module in this release of transformers",
            )
        )
    _cover(module, kind, is_video=False)
    where, prepare = _place_of(kind, "_preprocess_image_like_inputs"), f"self.{_PREPARE}"
    if name.endswith("Fast"):
        options = "images=images, do_convert_rgb=__, input_data_format=__, device=__"
        _require(where, f"images = {prepare}({options})\n__ = self._preprocess(images, **kwargs)")
        prepare += "(**)"
    else:
        _require(where, f"images = {prepare}(images, **kwargs)\nreturn self._preprocess(images, *args, **kwargs)")
    reroute(*where, {prepare: _put_off, "self._preprocess": _preprocess_images})

    where = _place_of(kind, "fetch_images")
    fetching = functools.partial(files.fetching, kind=kind, fetch=locate(*where))
    rewrite(*where, template="with fetching(self): ...", helpers={"fetching": fetching})
    reroute(*where, dict.fromkeys(["load_image", "load_image_as_tensor"], files.load_once))


# The later families use these classes too. The second is the name of the first before transformers 5.4.
_CLASSES = [
    ("qwen2_vl.image_processing_qwen2_vl", "Qwen2VLImageProcessor", _patch_images),
    ("qwen2_vl.image_processing_qwen2_vl_fast", "Qwen2VLImageProcessorFast", _patch_images),
    ("qwen2_vl.video_processing_qwen2_vl", "Qwen2VLVideoProcessor", _patch_videos),
    ("qwen3_vl.video_processing_qwen3_vl", "Qwen3VLVideoProcessor", _patch_videos),
]
PATCHES = [
    Patch(name, f"transformers.models.{module}", functools.partial(apply, kind), opt_in=name in _OPTIONS)
    for name in ("processor", *_OPTIONS)
    for module, kind, apply in _CLASSES
]
