"""Packed checkpoints that transformers expands to 16 or 32 bits. The user is told before the memory is taken.

This can go once transformers runs them packed, or says what expanding them costs.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from accel._internal import Groundwork, warn_once
from accel.patches.transformers.watching import if_possible
from accel.plugin import Refusal, note_refusal, rewrite

_FOR_COMPRESSED_TENSORS = (
    "To keep the weights packed, serve the checkpoint with vLLM, or load the original model with bitsandbytes or "
    "torchao. On a GPU of compute capability 8.9 or more, an FP8 checkpoint stays packed if you load it with "
    "CompressedTensorsConfig(use_optimized_inference=True)"
)
_FOR_FP8 = (
    "FP8 needs a GPU of compute capability 8.9 or more. "
    "To save memory on this device, load the original model with bitsandbytes or torchao"
)
_unable: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the FP8 quantizers that have found no device for their kernels


def _tell(subject: str, when: str, packed: int, expanded: int, remedy: str) -> None:
    growth = f"from {_size(packed)} " * bool(packed) + f"to about {_size(expanded)}"
    refusal = Refusal("quantised", subject, f"is expanded {when}, {growth}. {remedy}")
    note_refusal("packed_weights", refusal)
    warn_once(str(refusal))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _note_decompression(model: Any) -> None:
    if not hasattr(model, "ct_decompress_hook") or not hasattr(model, "dtype"):  # so transformers has not loaded it
        return
    packed = expanded = _bytes(model.parameters())
    for layer in model.modules():
        if getattr(layer, "quantization_status", None) == "compressed" and (count := _weights_in(layer)):
            held = [weight for name, weight in layer.named_parameters() if name in ("weight", "weight_packed")]
            expanded += count * model.dtype.itemsize - _bytes(held)
    if expanded > packed:
        _tell(
            "the compressed-tensors checkpoint", "in its first forward pass", packed, expanded, _FOR_COMPRESSED_TENSORS
        )


def _weights_in(layer: nn.Module) -> int:
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings * layer.embedding_dim
    return layer.in_features * layer.out_features if isinstance(layer, nn.Linear) else 0


def _watch_decompression(module: ModuleType) -> None:
    helpers = {"note_decompression": _note_decompression}
    rewrite(module, "ModelCompressor.decompress_model", template="note_decompression(model)\n...", helpers=helpers)


@contextlib.contextmanager
def _noting_if_unable(quantizer: Any) -> Iterator[None]:
    was_asked_for = getattr(quantizer.quantization_config, "dequantize", True)  # transformers 4 raises instead
    yield
    if not was_asked_for and quantizer.quantization_config.dequantize:
        _unable.add(quantizer)


def _note_fp8(quantizer: Any, model: Any, options: Mapping[str, Any]) -> None:
    """The model is still on the meta device, and its weights are not tied yet."""
    if quantizer in _unable:
        packed = sum(Path(file).stat().st_size for file in options.get("checkpoint_files") or ())
        tied = getattr(model, "all_tied_weights_keys", ())
        expanded = _bytes(weight for name, weight in model.named_parameters() if name not in tied)
        _tell("the FP8 checkpoint", "as it is loaded", packed, expanded, _FOR_FP8)


def _watch_fp8(module: ModuleType) -> None:
    kind = "FineGrainedFP8HfQuantizer"
    helpers = {"noting_if_unable": _noting_if_unable, "note_fp8": _note_fp8}
    rewrite(module, f"{kind}.validate_environment", template="with noting_if_unable(self): ...", helpers=helpers)
    template = "note_fp8(self, model, kwargs)\n..."
    rewrite(module, f"{kind}._process_model_before_weight_loading", template=template, helpers=helpers)


_WATCHERS = {
    "compressed_tensors.compressors.model_compressors.model_compressor": _watch_decompression,
    "transformers.quantizers.quantizer_finegrained_fp8": _watch_fp8,
}
PATCHES = [Groundwork("status", module, partial(if_possible, watch)) for module, watch in _WATCHERS.items()]
