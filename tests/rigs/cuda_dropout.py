"""PyTorch's fp32 dropout on CUDA in NumPy: its grid, its loop, and cuRAND's Philox, as their sources have them."""

from dataclasses import dataclass

import numpy as np
import torch

WORD = 2**32
BLOCK = 256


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


@dataclass
class Generator:
    """A GPU's, with the number of blocks that the GPU runs at once."""

    blocks: int
    seed: int = 0
    offset: int = 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset

    def dropout_mask(self, count, p):
        assert count % 4 == 0, "only the kernel with vectors of four is modelled"
        threads = BLOCK * min((count + BLOCK - 1) // BLOCK, self.blocks)
        subsequence, step = np.arange(threads), self.offset // 4
        self.offset += ((count - 1) // (threads * 4) + 1) * 4
        mask, index = np.zeros(count, bool), subsequence * 4
        while (running := index < count).any():
            counter = np.broadcast_arrays(step % WORD, step // WORD, subsequence, 0)
            bits = philox(counter, (self.seed % WORD, self.seed // WORD))
            uniform = bits.astype(np.float32) * np.float32(2.3283064e-10) + np.float32(2.3283064e-10 / 2)
            mask[index[running, None] + np.arange(4)] = uniform[running] < np.float32(1 - p)
            index, step = index + threads * 4, step + 1
        return torch.from_numpy(mask)


def install(monkeypatch, generator):
    """Has the CUDA backend draw the masks of CPU tensors from this generator."""
    from accel.backends.cuda import dropout_mask

    found = dropout_mask.Philox(generator, generator.blocks * BLOCK)
    monkeypatch.setattr(dropout_mask, "philox_of", lambda device: found)
