"""Matmuls, norms and convolutions as a GPU has them."""

import torch
from torch.nn.functional import gelu

from rigs.cuda.formula import formula, overload, widened

aten = torch.ops.aten


def in_float32(name):
    """For an operator that the CPU has, but not with a GPU's mix of dtypes, or only slowly."""
    keywords = {argument.name for argument in overload(name)._schema.arguments if argument.kwarg_only}

    @formula(name)
    def compute(**arguments):
        positional = [widened(value) for key, value in arguments.items() if key not in keywords]
        return overload(name)(*positional, **{key: arguments[key] for key in keywords})


for name in ("mm", "bmm", "addmm", "native_layer_norm", "native_layer_norm_backward", "convolution_backward"):
    in_float32(name)


@formula("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def matmul(x, mat2, **_):
    return widened(x) @ widened(mat2)


@formula("addmm.dtype", "addmm.dtype_out")
def addmm(x, mat1, mat2, beta, alpha, **_):
    return torch.addmm(widened(x), widened(mat1), widened(mat2), beta=beta, alpha=alpha)


@formula("_addmm_activation")
def addmm_activation(use_gelu, **arguments):
    """cuBLAS's epilogue has the tanh GELU, and rounds only after it."""
    total = addmm(**arguments)
    return gelu(total, approximate="tanh") if use_gelu else total.relu()


@formula("sort.stable", "sort.values_stable")
def sort(x, dim, descending, **_):
    """A GPU's merge and radix sorts keep ties in order, asked or not. The CPU's does not."""
    return torch.sort(x, dim=dim, descending=descending, stable=True)


@formula("_softmax")
def softmax(x, dim, half_to_float):
    return widened(x).softmax(dim)


@formula("_log_softmax")
def log_softmax(x, dim, half_to_float):
    return widened(x).log_softmax(dim)


@formula("_softmax_backward_data")
def softmax_backward(grad_output, output, dim, input_dtype):
    return aten._softmax_backward_data(widened(grad_output), widened(output), dim, widened(output).dtype)


@formula("_log_softmax_backward_data")
def log_softmax_backward(grad_output, output, dim, input_dtype):
    return aten._log_softmax_backward_data(widened(grad_output), widened(output), dim, widened(output).dtype)


@formula("histc")
def histc(x, bins, min, max):
    return x.double().histc(bins, min, max)


@formula("_fused_rms_norm")
def rms_norm(input, normalized_shape, weight, eps):
    x, axes = widened(input), tuple(range(-len(normalized_shape), 0))
    scale = torch.rsqrt(x.square().mean(axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps))
    return x * scale if weight is None else x * scale * weight, scale


@formula("_fused_rms_norm_backward")
def rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask):
    normed, axes = input * rstd, tuple(range(-len(normalized_shape), 0))
    grad_normed = widened(grad_out) if weight is None else widened(grad_out) * weight
    grad_x = rstd * (grad_normed - normed * (grad_normed * normed).mean(axes, keepdim=True))
    return grad_x, (grad_out * normed).sum_to_size(normalized_shape)


def in_tf32(x):
    """Rounded to 10 bits of mantissa."""
    return ((x.view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)


@formula("cudnn_convolution")
def cudnn_convolution(x, weight, padding, stride, dilation, groups, allow_tf32, **_):
    """PyTorch allows TF32 by default. cuDNN need not take it, and here it always does."""
    uses_tf32 = allow_tf32 and x.dtype == torch.float32 and torch.cuda.get_device_capability() >= (8, 0)
    x, weight = map(in_tf32 if uses_tf32 else widened, (x, weight))
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


@formula("_conv_depthwise2d")
def depthwise_convolution(x, weight, bias, stride, padding, dilation, **_):
    return aten.convolution(*map(widened, (x, weight, bias)), stride, padding, dilation, False, [0, 0], x.shape[1])


@formula("_convert_weight_to_int4pack")
def pack_int4(x, **_):
    """Only the matmul below reads the result, so the bytes keep their order."""
    return x.contiguous().view(torch.int32)


@formula("_weight_int4pack_mm")
def int4_matmul(x, mat2, qGroupSize, qScaleAndZeros):
    scales, zeros = (each.t().repeat_interleave(qGroupSize, 1) for each in widened(qScaleAndZeros).unbind(-1))
    pairs = mat2.view(torch.uint8).view(len(scales), -1)
    weight = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).float()
    return widened(x) @ ((weight - 8) * scales + zeros).t()
