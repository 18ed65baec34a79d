"""A third-party plugin: a backend with two kernels, and a patch for a model of its own."""

import torch

import accel


def swiglu(gate, up):
    return (gate.float() * gate.float().sigmoid() * up.float()).to(torch.result_type(gate, up))


def swiglu_backward(upstream, gate, up, *, needs):
    upstream, gate, up = upstream.float(), gate.float(), up.float()
    sigmoid = gate.sigmoid()
    return upstream * up * sigmoid * (1 + gate * (1 - sigmoid)), upstream * gate * sigmoid


def rotary_mul(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([-second, first], -1), sin)


def fuse_gate(module):
    stock = module.gate
    module.gate = accel.ops.swiglu
    return lambda: setattr(module, "gate", stock)


@accel.hookimpl
def accel_backends():
    kernels = [
        accel.Kernel("swiglu", swiglu, swiglu_backward),
        accel.Kernel("rotary_mul", rotary_mul, composite=True),
    ]
    return [accel.Backend("example", "cpu", lambda: kernels)]


@accel.hookimpl
def accel_patches():
    return [accel.Patch("example_gate", "example_model", fuse_gate, ops=("swiglu",))]
