"""The very numbers that PyTorch's dropout draws on a GPU, as ATen's Dropout.cu and cuRAND's headers have them.

The real host code chooses the grid and the kernel, and advances the generator. Thread t then draws from Philox
subsequence t, starting at the generator's offset. The threads take one vector of elements each, in turn, and each
element takes its thread's next number. With vectors of two, some releases skip every other pair; that is not modelled.
"""

import ctypes
import re

import numpy as np
import torch

from rigs.cuda.formula import formula, operators, widened

WORD = 2**32


class Draw(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_uint64) for name in ("seed", "offset", "threads")), ("kernel", ctypes.c_char_p))


operators.rig_draw.restype = ctypes.POINTER(Draw)


def philox(counter, key):
    """Philox4x32-10 of four words, or arrays of them, under a key of two."""
    c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in counter)
    k0, k1 = key
    for _ in range(10):
        high0, low0 = np.divmod(c0 * np.uint64(0xD2511F53), np.uint64(WORD))
        high1, low1 = np.divmod(c2 * np.uint64(0xCD9E8D57), np.uint64(WORD))
        c0, c1, c2, c3 = high1 ^ c1 ^ np.uint64(k0), low1, high0 ^ c3 ^ np.uint64(k1), low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return np.stack([c0, c1, c2, c3], -1).astype(np.uint32)


def _vector_size(kernel):
    """From the mangled name of fused_dropout_kernel_vec<..., VEC, mask>. The other kernel takes single elements."""
    return int(re.search(r"Li(\d+)E[bh]E", kernel)[1]) if "kernel_vec" in kernel else 1


def _uniforms(count, draw):
    size = _vector_size(draw.kernel.decode())
    vector, lane = np.divmod(np.arange(count), size)
    turn, thread = np.divmod(vector, draw.threads)
    step, word = np.divmod(draw.offset + turn * size + lane, 4)
    bits = philox((step % WORD, step // WORD, thread, 0 * thread), (draw.seed % WORD, draw.seed // WORD))
    return bits[np.arange(count), word].astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


@formula("native_dropout")
def native_dropout(input, p, train):
    draw, keep = operators.rig_draw().contents, np.float32(1 - p)
    kept = torch.from_numpy(_uniforms(input.numel(), draw) < keep)
    # Vectors lie in the order of memory, and single elements in that of their indices.
    strides = torch.empty_like(input).stride() if b"kernel_vec" in draw.kernel else input.contiguous().stride()
    mask = kept.as_strided(input.shape, strides)
    return widened(input) * mask * float(np.float32(1) / keep), mask


@formula("_fused_dropout")
def fused_dropout(x, p, generator):
    """The same kernel, for a generator of the caller's. Its `p` is the share that is kept."""
    return native_dropout(x, 1 - p, True)
