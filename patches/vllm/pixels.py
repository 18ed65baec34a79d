"""vLLM calls transformers' processors for vision encoders of its own, which cannot read `uint8_pixels`' bytes."""

from contextlib import AbstractContextManager
from types import ModuleType

from accel._internal import StockPixels, entered
from accel.plugin import Patch, rewrite


def _stock_pixels() -> AbstractContextManager[None]:
    return entered(StockPixels())


def _process_as_stock(module: ModuleType) -> None:
    rewrite(
        module,
        "InputProcessingContext.call_hf_processor",
        template="with stock_pixels(): ...",
        helpers={"stock_pixels": _stock_pixels},
    )


# Without it the first image would stop the engine.
PATCHES = [Patch("uint8_pixels", "vllm.multimodal.processing.context", _process_as_stock, opt_in=True, required=True)]
