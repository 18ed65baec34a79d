"""A third-party plugin: an op of its own, a backend with three kernels, and a patch by splice for its own model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import plugin


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.gelu(gate) * up


GEGLU = plugin.register_op(
    plugin.Op(
        name="example_geglu",
        reference=_geglu,
        differentiable=("gate", "up"),
        probe=lambda make, width: (make(8, width), make(8, width)),
        samples=lambda make: {"usual": (make(2, 5, 256), make(2, 5, 256))},
    )
)


def geglu(gate, up):
    return plugin.dispatch(GEGLU, gate, up)


class Plan(NamedTuple):
    """What is worked out once for each layout. A real backend would keep its grid and its binary here."""

    dtype: torch.dtype


def plan_geglu(gate, up):
    return Plan(torch.promote_types(gate.dtype, up.dtype))


@plugin.planned(plan_geglu)
@plugin.saves("gate", "up")
def geglu_forward(plan, gate, up):
    return (nn.functional.gelu(gate.float()) * up).to(plan.dtype)


def geglu_backward(grad_out, gate, up, *, needs):
    grad_out, gate = grad_out.float(), gate.float()
    grad_gate = torch.ops.aten.gelu_backward(grad_out * up, gate) if needs.gate else None
    grad_up = grad_out * nn.functional.gelu(gate) if needs.up else None
    return grad_gate, grad_up


@plugin.saves("gate", "up")
def swiglu_forward(gate, up):
    return (gate.float() * gate.float().sigmoid() * up.float()).to(torch.result_type(gate, up))


def swiglu_backward(grad_out, gate, up, *, needs):
    grad_out, gate, up = grad_out.float(), gate.float(), up.float()
    sigmoid = gate.sigmoid()
    return grad_out * up * sigmoid * (1 + gate * (1 - sigmoid)), grad_out * gate * sigmoid


def rotary_mul(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([-second, first], -1), sin)


@plugin.hookimpl
def accel_backends():
    kernels = [
        plugin.Kernel("example_geglu", geglu_forward, geglu_backward),
        plugin.Kernel("swiglu", swiglu_forward, swiglu_backward),
        plugin.Kernel("rotary_mul", rotary_mul, composite=True),
    ]
    return [plugin.Backend("example", "cpu", lambda: kernels)]


def fuse_mlp(module):
    exact_gelu = plugin.Bypassed(nn.GELU)

    def is_exact_gelu(activation):
        return plugin.is_bare(activation, exact_gelu) and activation.approximate == "none"

    return plugin.splice(
        module,
        "MLP.forward",
        pattern="HIDDEN = self.activation(self.gate(X)) * self.up(X)",
        guard="is_exact_gelu(self.activation)",
        fused="HIDDEN = geglu(self.gate(X), self.up(X))",
        otherwise="the activation is not the exact GELU, or is hooked",
        helpers={"is_exact_gelu": is_exact_gelu, "geglu": geglu},
    )


@plugin.hookimpl
def accel_patches():
    return [plugin.Patch("example_mlp", "example_model", fuse_mlp, ops=("example_geglu",))]
