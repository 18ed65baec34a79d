"""The sum, the division and the cast that follow a router's top-k, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.cuda.launch import TILE, Launcher, power_of_two, tiles
from accel.plugin import Kernel, planned


@triton.jit(do_not_specialize=["tokens"])
def routing_weights_kernel(
    top_probs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    mask = (token < tokens) & (slot < K)
    top_probs = tl.load(top_probs_ptr + token * K + slot, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * K + slot, tl.div_rn(top_probs, tl.sum(top_probs, 1, keep_dims=True)), mask)


def _plan(top_probs: Tensor) -> Launcher:
    k = top_probs.shape[-1]
    tokens, slots = top_probs.numel() // k, power_of_two(k)
    tile = {"TOKENS": TILE // slots, "SLOTS": slots}
    return Launcher(routing_weights_kernel, tiles(tokens, tile["TOKENS"]), tokens=tokens, K=k, **tile)


@planned(_plan, like=lambda like: True)
def routing_weights_forward(launcher: Launcher, top_probs: Tensor, like: Tensor) -> Tensor:
    out = like.new_empty(top_probs.shape)
    launcher.launch(top_probs=top_probs, out=out)
    return out


def _refuses(top_probs: Tensor, like: Tensor) -> str | None:
    return f"it supports up to {TILE} experts for each token" if top_probs.shape[-1] > TILE else None


KERNEL = Kernel("routing_weights", routing_weights_forward, refuses=_refuses)
