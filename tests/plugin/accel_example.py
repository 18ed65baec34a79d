"""A third-party plugin: an op, three kernels, graphs for a device type of its own, and two patches for its model."""

import importlib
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


def capture(run, device):
    return importlib.import_module("example_device").capture(run, device)


@plugin.hookimpl
def accel_backends():
    kernels = [
        plugin.Kernel("example_geglu", geglu_forward, geglu_backward),
        plugin.Kernel("swiglu", swiglu_forward, swiglu_backward),
        plugin.Kernel("rotary_mul", rotary_mul, composite=True),
    ]
    return [
        plugin.Backend("example", "cpu", lambda: kernels),
        plugin.Backend("example_device", "example", list, graphs=capture),
    ]


def fuse_mlp(module):
    gelu = plugin.Bypassed(nn.GELU)

    def why_not_exact_gelu(activation):
        if refusal := plugin.why_not_bare(activation, gelu):
            return refusal
        return None if activation.approximate == "none" else plugin.Refusal("unsupported", "GELU", "is approximate")

    plugin.splice(
        module,
        "MLP.forward",
        pattern="HIDDEN = self.activation(self.gate(X)) * self.up(X)",
        refuses="why_not_exact_gelu(self.activation)",
        fused="HIDDEN = geglu(self.gate(X), self.up(X))",
        helpers={"why_not_exact_gelu": why_not_exact_gelu, "geglu": geglu},
    )


def in_bf16(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer(x)


def narrow_the_last_matmul(module):
    """This changes the result, so the user has to ask for it."""
    plugin.reroute(module, "MLP.forward", {"self.down": in_bf16})


def advise_bf16(status):
    has_run = any(patch.name == "example_mlp" and patch.has_run for patch in status.patches)
    is_unasked = any(patch.name == "example_bf16" and patch.cause == "not asked for" for patch in status.patches)
    return "example_bf16=True multiplies by the MLP's last weight in bf16." if has_run and is_unasked else ""


@plugin.hookimpl
def accel_patches():
    return [
        plugin.Patch("example_mlp", "example_model", fuse_mlp, ops=("example_geglu",), label="GeGLU"),
        plugin.Patch("example_bf16", "example_model", narrow_the_last_matmul, opt_in=True, advice=advise_bf16),
    ]
