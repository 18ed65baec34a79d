"""A delta net's step in two launches, for any number of tokens. A program keeps its part of the state in registers.

flash-linear-attention's gated delta rule keeps only the last state, and starts from no indexed one.
"""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from accel.backends.cuda.launch import Launcher, power_of_two, tiles
from accel.ops.layouts import delta_step_kernels

_CHANNELS = 128  # of a program, so that one row of 8192 channels spreads over 64 processors
_STATE = 4096  # elements of a program: 32 registers in each thread


@triton.jit(do_not_specialize=["tokens", "slots"])
def conv_step_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    states_ptr: tl.tensor,
    last_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    channels: tl.tensor,
    channel_stride: tl.tensor,
    tap_stride: tl.tensor,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    across = tl.cdiv(channels, CHANNELS)
    row = (tl.program_id(0) // across).to(tl.int64)
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    tap = tl.arange(0, TAPS)[None, :]
    inside, slot_size = (channel[:, None] < channels) & (tap < WINDOW), channels * WINDOW
    windows, weights = states_ptr + channel[:, None] * channel_stride, weight_ptr + channel[:, None] * WINDOW
    slot = row * slots
    if last_ptr is not None:
        slot += tl.load(last_ptr + row)
    # A ring, in which each token takes the place of the oldest.
    ring = tl.load(windows + slot * slot_size + tap * tap_stride, inside, 0).to(tl.float32)
    tl.debug_barrier()  # another thread will overwrite what this one has read
    for token in range(tokens):
        at = (row * tokens + token) * channels + channel
        x = tl.load(x_ptr + at, channel < channels, 0).to(tl.float32)
        ring = tl.where(tap == token % WINDOW, x[:, None], ring)
        in_order = (tap + WINDOW - 1 - token % WINDOW) % WINDOW
        tl.store(windows + (row * slots + token) * slot_size + in_order * tap_stride, ring, inside)
        total = tl.sum(ring * tl.load(weights + in_order, inside, 0).to(tl.float32), 1)
        total = total.to(weight_ptr.dtype.element_ty).to(tl.float32)  # stock rounds here, and after the SiLU
        silu = (total / (1 + tl.exp(-total))).to(weight_ptr.dtype.element_ty)
        tl.store(out_ptr + at, silu.to(tl.float32), channel < channels)


@triton.jit
def _unit_length(pointers: tl.tensor, inside: tl.tensor, eps: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, inside, 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + eps)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient restores what 1 + e^x rounds away, on which a head with a long memory depends."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0) + tl.where(rounded == 0, small, tl.log(1 + small) * (small / rounded))


@triton.jit(do_not_specialize=["tokens", "slots", "heads", "heads_per_key"])
def delta_rule_step_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    last_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    heads_per_key: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    across = tl.cdiv(value_dim, VALUES)
    row, head = (tl.program_id(0) // across // heads).to(tl.int64), tl.program_id(0) // across % heads
    key, value = tl.arange(0, KEYS), tl.program_id(0) % across * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < key_dim, value < value_dim
    inside, slot_size = is_key[:, None] & is_value[None, :], heads * key_dim * value_dim
    in_slot = (head * key_dim + key[:, None]) * value_dim + value[None, :]
    slot = row * slots
    if last_ptr is not None:
        slot += tl.load(last_ptr + row)
    state = tl.load(states_ptr + slot * slot_size + in_slot, inside, 0).to(tl.float32)
    tl.debug_barrier()  # in a small tile, several threads read an element that one will overwrite
    rate, bias = tl.exp(tl.load(a_log_ptr + head).to(tl.float32)), tl.load(dt_bias_ptr + head).to(tl.float32)
    in_token = head // heads_per_key * key_dim + key
    for index in range(tokens):
        token = row * tokens + index
        q = _unit_length(q_ptr + token * q_stride + in_token, is_key, eps) * scale
        k = _unit_length(k_ptr + token * k_stride + in_token, is_key, eps)
        v = tl.load(v_ptr + token * v_stride + head * value_dim + value, is_value, 0).to(tl.float32)
        gate = token * heads + head
        strength = tl.sigmoid(tl.load(b_ptr + gate).to(tl.float32)).to(b_ptr.dtype.element_ty).to(tl.float32)
        state *= tl.exp(-rate * _softplus(tl.load(a_ptr + gate).to(tl.float32) + bias))
        update = (v - tl.sum(state * k[:, None], 0)) * strength
        state += k[:, None] * update[None, :]
        tl.store(out_ptr + gate * value_dim + value, tl.sum(state * q[:, None], 0), is_value)
        stored = state.to(states_ptr.dtype.element_ty)
        tl.store(states_ptr + (row * slots + index) * slot_size + in_slot, stored, inside)
        state = stored.to(tl.float32)


def _plan_conv(_dtypes: object, sizes: Mapping[str, Any]) -> Launcher:
    numbers = dict(sizes)
    programs, window = numbers.pop("rows") * tiles(sizes["channels"], _CHANNELS), numbers.pop("window")
    return Launcher(conv_step_kernel, programs, **numbers, WINDOW=window, TAPS=power_of_two(window), CHANNELS=_CHANNELS)


def _plan_rule(_dtypes: object, sizes: Mapping[str, Any]) -> Launcher:
    numbers, keys = dict(sizes), power_of_two(sizes["key_dim"])
    values = min(power_of_two(sizes["value_dim"]), _STATE // keys)
    programs = numbers.pop("rows") * sizes["heads"] * tiles(sizes["value_dim"], values)
    return Launcher(delta_rule_step_kernel, programs, **numbers, KEYS=keys, VALUES=values)


KERNELS = delta_step_kernels(_plan_conv, _plan_rule)
