"""Made-up pixels in both forms: stock's floats, and the bytes of `uint8_pixels`."""

import torch

from accel._pixels import encode_pixels

FRAMES = {"pixel_values": 1, "pixel_values_videos": 2}
TABLE = ((torch.arange(256) - 127.5) / 127.5).expand(3, -1)


def both_forms(batch, side=4):
    """The batch twice, with its random floats rounded to bytes. Equal rows stay equal, and nothing is drawn."""
    floats, encoded = dict(batch), dict(batch)
    for name in FRAMES.keys() & batch.keys():
        pixels = batch[name]
        patches = (pixels.cpu().float() * 64 + 128).clamp(0, 255).to(torch.uint8).view(len(pixels), 3, 2, side, side)
        patches = patches[:, :, : FRAMES[name]]
        floats[name] = TABLE[0][patches.long()].expand(-1, -1, 2, -1, -1).flatten(1).to(pixels.device)
        encoded[name] = encode_pixels(patches, TABLE).to(pixels.device)
    return floats, encoded


def changed(batch, change):
    return {name: change(value) if name in FRAMES else value for name, value in batch.items()}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
