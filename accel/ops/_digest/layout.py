"""The sizes of a digest and of its keys."""

SUMS = 2
"""The int64 values in a digest. Each has keys of its own."""
BLOCK = 8192
"""In bytes. The inner key is twice as long, and stays in a core's first cache."""
PIECE = 16 * BLOCK
"""What a kernel's thread or program reads at a time."""
INNER_SHAPE = SUMS, BLOCK // 4
OUTER_SHAPE = SUMS, 2 * SUMS
"""Of the outer key, for each block."""


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)
