"""What CANN does for each `npu::` operator: its documented limits, then its formula, in fp32.

Written from the vendor's manual and not from the backend's guards, so that the two check each other.
"""

import os

import torch
import torch_npu
from torch.nn.functional import silu


class BeyondLimits(AssertionError):
    pass


def require(condition, limit):
    if not condition:
        raise BeyondLimits(limit)


def product():
    soc = os.environ.get("RIG_SOC", "Ascend910B3")
    known = {"Ascend910B3": "A2", "Ascend910_9392": "A3", "Ascend310P3": "310P", "Ascend910B": "910A"}
    return known.get(soc, soc)


def require_support(products, *tensors):
    require(product() in products, f"not listed for {product()}")
    dtypes = {torch.float32, torch.float16} | ({torch.bfloat16} if product() in ("A2", "A3") else set())
    require({t.dtype for t in tensors} <= dtypes, "dtype")


def npu_rms_norm(x, gamma, epsilon=1e-6):
    require_support({"A2", "A3", "310P", "910A"}, x, gamma)
    require(2 <= x.dim() <= 8, "rank")
    require(gamma.shape == x.shape[-1:], "gamma's shape")
    require(
        gamma.dtype == x.dtype or (gamma.dtype == torch.float32 and product() in ("A2", "A3")),
        "gamma's dtype",
    )
    require(product() != "310P" or x.shape[-1] * x.element_size() >= 32, "row of 32 bytes")
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x.float() * rstd * gamma.float(), rstd


def npu_rms_norm_backward(dy, x, gamma, rstd):
    require_support({"A2", "A3", "910A"}, dy, x, gamma)
    require((dy.shape, dy.dtype) == (x.shape, x.dtype), "dy is like x")
    normal, weighted = x.float() * rstd, dy.float() * gamma.float()
    dx = (weighted - normal * (weighted * normal).mean(-1, keepdim=True)) * rstd
    return dx, (dy.float() * normal).sum_to_size(gamma.shape)


def npu_swiglu(x, dim=-1):
    require_support({"A2"}, x)
    require(1 <= x.dim() <= 8, "rank")
    require(x.shape[dim] % 2 == 0, "even split")
    require(x.numel() and x.is_contiguous(), "contiguous and not empty")
    gate, up = x.float().chunk(2, dim)
    return silu(gate) * up


def npu_swiglu_backward(dy, x, dim=-1):
    npu_swiglu(x, dim)
    require(dy.is_contiguous() and dy.dtype == x.dtype, "contiguous dy of x's dtype")
    (gate, up), dy = x.float().chunk(2, dim), dy.float()
    return torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * silu(gate)], dim)


def _require_rotary(x, cos, sin, mode):
    require_support({"A2", "A3", "310P", "910A"}, x, cos, sin)
    require(mode == "half", "only half mode is modelled")
    require(x.dim() == cos.dim() == 4 and cos.shape == sin.shape, "rank")
    require(x.numel() and x.shape[-1] % 2 == 0, "even width")
    require(not (cos.abs() > 1).any() and not (sin.abs() > 1).any(), "cos and sin within [-1, 1]")
    jit = product() in ("310P", "910A") or not torch_npu.npu.is_jit_compile_false()
    layouts = {
        "BNSD": ["11SD", "B1SD", "BNSD"],
        "BSND": ["1S1D", "BS1D", "BSND"],
        "SBND": ["S11D", "SB1D", "SBND"],
    }

    def allows(layout, tables):
        size = dict(zip(layout, x.shape, strict=True))
        if tuple(cos.shape) not in [tuple(size.get(axis, 1) for axis in table) for table in tables]:
            return False
        if jit:
            return size["D"] == 128 and max(size["B"], size["N"]) <= 1000 and size["B"] * size["N"] <= 1024
        return size["D"] < 896 and max(size["B"], size["N"]) < 1000

    require(not (jit and product() == "A3"), "JIT compilation on A3")
    require(any(allows(layout, tables[:1] if jit else tables) for layout, tables in layouts.items()), "shape")


def npu_rotary_mul(x, cos, sin, rotary_mode="half", rotate=None):
    _require_rotary(x, cos, sin, rotary_mode)
    require(rotate is None, "a rotation matrix is not modelled")
    first, second = x.float().chunk(2, -1)
    # The vendor's wrapper casts the tables to x's dtype.
    return x.float() * cos.to(x.dtype).float() + torch.cat([-second, first], -1) * sin.to(x.dtype).float()


def npu_rotary_mul_backward(dy, x, cos, sin, rotary_mode="half"):
    _require_rotary(x, cos, sin, rotary_mode)
    first, second = (dy.float() * sin.to(x.dtype).float()).chunk(2, -1)
    dx = dy.float() * cos.to(x.dtype).float() + torch.cat([second, -first], -1)
    # CANN is not given x unless the tables need gradients, so theirs are not to be relied on.
    return dx, torch.full_like(cos, torch.nan), torch.full_like(sin, torch.nan)


def npu_format_cast(x, acl_format, **_):
    require(acl_format in (0, 2), "only the plain formats, NCHW and ND, are modelled")
    return x


def npu_dtype_cast(x, dtype):
    return x.to(dtype)


_npu_dtype_cast = npu_dtype_cast_backward = _npu_dtype_cast_backward = npu_dtype_cast
