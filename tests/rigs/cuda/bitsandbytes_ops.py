"""Gives values to bitsandbytes' CUDA kernels, as aten.py does to ATen's. It is imported right after bitsandbytes.

Its real CUDA library runs and launches, on the stream that it picks. Its own kernels for the CPU then give the values.
"""

import ctypes

from rigs.cuda.aten import without_stderr
from rigs.cuda.formula import operators

_4_BITS = ["gemm_4bit", "quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"]
_8_BITS = ["int8_vectorwise_quant", "int8_linear_matmul", "int8_mm_dequant"]

with without_stderr():
    for name in _4_BITS + _8_BITS:
        operators.rig_give_values(b"bitsandbytes", name.encode(), b"", ctypes.c_bool(False))
