"""The multiplications in one forward of the vision and audio towers."""

from typing import Any, NamedTuple

from accel.flops._config import get


class Tower(NamedTuple):
    first_layer: int = 0
    later_layers: int = 0
    attention: int = 0

    def flops(self, trained: bool) -> tuple[int, int]:
        """Linear and attention. Pixels and sound need no gradient, which spares the first layer a matmul."""
        passes = 3 if trained else 1
        return 2 * (min(passes, 2) * self.first_layer + passes * self.later_layers), 2 * passes * self.attention


def vision(config: Any, grids: list[list[int]], deepstack: bool) -> Tower:
    hidden, depth = get(config, "hidden_size"), get(config, "depth")
    pixels = get(config, "in_channels", 3) * get(config, "temporal_patch_size") * get(config, "patch_size") ** 2
    block = 4 * hidden + 2 * get(config, "intermediate_size")
    # A merger works on a square of patches at once.
    merger = hidden * get(config, "spatial_merge_size") ** 2 + get(config, "out_hidden_size")
    mergers = 1 + (len(get(config, "deepstack_visual_indexes")) if deepstack else 0)
    patches, pairs = sum(t * h * w for t, h, w in grids), sum(t * (h * w) ** 2 for t, h, w in grids)
    return Tower(
        patches * pixels * hidden, patches * hidden * (depth * block + mergers * merger), 2 * pairs * depth * hidden
    )


def audio(config: Any, clips: list[int]) -> Tower:
    """Clips are cut into chunks for three 3 x 3 convolutions of stride 2, and attend within windows of chunks."""
    hidden, depth = get(config, "d_model"), get(config, "encoder_layers")
    channels, bins, chunk = (
        get(config, "downsample_hidden_size"),
        get(config, "num_mel_bins"),
        2 * get(config, "n_window"),
    )
    window = get(config, "n_window_infer") // chunk * _halved(chunk, 3)

    def steps(frames: int, convolutions: int) -> int:
        return sum(_halved(piece, convolutions) for piece in _pieces(frames, chunk))

    first, second, third = (_halved(bins, n) * sum(steps(frames, n) for frames in clips) for n in (1, 2, 3))
    tokens = [steps(frames, 3) for frames in clips]
    convolutions = 9 * channels**2 * (second + third) + third * channels * hidden
    per_token = hidden * (
        depth * (4 * hidden + 2 * get(config, "encoder_ffn_dim")) + hidden + get(config, "output_dim")
    )
    pairs = sum(piece**2 for length in tokens for piece in _pieces(length, window))
    return Tower(9 * channels * first, convolutions + sum(tokens) * per_token, 2 * pairs * depth * hidden)


def _halved(size: int, times: int) -> int:
    return -(-size // (1 << times))


def _pieces(length: int, size: int) -> list[int]:
    return [min(size, length - start) for start in range(0, length, size)]
