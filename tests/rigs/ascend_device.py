"""Values for real `npu:0` tensors that live in host memory (see `ascend_runtime`).

ATen operators run as their CPU kernels on the same bytes. An `npu::` operator goes through the vendor's
C++, which checks its schema and allocates its outputs, and `ascend_operators` then fills them. Autograd
is the vendor's own, and so are graphs (see `ascend_capture`).
"""

import collections
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from rigs import ascend_capture, ascend_operators

aten = torch.ops.aten
calls = collections.Counter()  # of `npu::` operators

NO_VALUES = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    torch.ops.npu.get_npu_format,
}
TAKE_HOST_TENSORS = {
    aten._to_copy,
    aten.copy_,
    aten.index,
    aten.index_put,
    aten.index_put_,
    torch.ops.npu.npu_fusion_attention_grad_v3,  # its seed
}
# CANN waits for the stream inside these, to learn the shape of the result.
READ_THEIR_SHAPE = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.unique_dim}
# torch_npu launches these from its autograd layer, where no mode sees them. None has a gradient.
LAUNCHED_ABOVE_MODES = [aten.one_hot.default, aten.argsort.default, aten.argsort.stable, aten.where.default]
_overrides = torch.library.Library("aten", "IMPL")


def install():
    """For this thread and every later one, as a real NPU would be."""
    _name_the_device_a_stand_in()
    ascend_capture.install()
    Device().__enter__()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for operator in LAUNCHED_ABOVE_MODES:
            _overrides.impl(operator, operator.decompose, "AutogradPrivateUse1")
    # Random operators run on the host too, and draw from its generator.
    torch.npu.get_rng_state = lambda device="npu": torch.get_rng_state()
    torch.npu.set_rng_state = lambda new_state, device="npu": torch.set_rng_state(new_state)
    run = threading.Thread.run

    def run_with_device(thread):
        with Device():
            run(thread)

    threading.Thread.run = run_with_device


def _name_the_device_a_stand_in():
    """torch_npu refuses a name that it does not know, but looks the chip up only once."""
    torch.npu.utils.get_soc_version()
    ctypes.c_int.in_dll(ascend_capture.runtime(), "is_named_a_stand_in").value = 1


class Device(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = _leaves((args, kwargs))
        if FakeTensor in types:  # from which a DTensor learns the shape of a result
            return func(*args, **kwargs)
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # the compiler's stand-ins
        if not any(map(_is_npu, leaves)):
            return func(*args, **kwargs)
        if func.namespace == "accel" and not _can_decompose(func):  # what a compiled graph calls: a kernel of ours
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if func.namespace != "npu" and _can_decompose(func):  # reaches a mode only under inference_mode
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or func.overloadpacket in NO_VALUES or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        on_host = any(isinstance(t, torch.Tensor) and t.is_cpu and t.dim() for t in leaves)
        if on_host and func.overloadpacket not in TAKE_HOST_TENSORS:
            raise RuntimeError(f"{func} was given tensors on both the host and the NPU")
        if func.namespace == "npu":
            calls[func.overloadpacket.__name__] += 1
        if ascend_capture.is_capturing():
            return _captured(func, args, kwargs)
        return (_vendor_operator if func.namespace == "npu" else _aten_operator)(func, args, kwargs)


def _host_kernel(func):
    if func.namespace == "npu":
        return getattr(ascend_operators, func.overloadpacket.__name__)
    return HOST_KERNELS.get(func, func)


def _captured(func, args, kwargs):
    """The host's views own no memory, as a real graph keeps no tensor alive."""
    if func.overloadpacket in READ_THEIR_SHAPE:
        torch.npu.current_stream().synchronize()
    outputs = func(*args, **kwargs)
    host_args, host_kwargs, host_outputs = _mapped(_on_host, (args, kwargs, outputs))
    ascend_capture.record(lambda: _fill(func, host_outputs, _host_kernel(func)(*host_args, **host_kwargs)))
    return outputs


def _vendor_operator(func, args, kwargs):
    values = _host_kernel(func)(*_mapped(_on_host, args), **_mapped(_on_host, kwargs))
    outputs = func(*args, **kwargs)
    _fill(func, outputs, values)
    return outputs


def _fill(func, outputs, values):
    for output, value in zip(_leaves(outputs), _leaves(values), strict=True):
        if value is ...:  # the rest are not modelled
            break
        if output is None:  # a gradient that is not needed
            continue
        assert output.shape == value.shape, f"{func} allocates {output.shape}, not {value.shape}"
        _on_host(output).copy_(value)


def _aten_operator(func, args, kwargs):
    host_args, host_kwargs = _mapped(_on_host, (args, kwargs))
    result = _host_kernel(func)(*host_args, **host_kwargs)
    if kwargs.get("device") is not None and not _is_npu(kwargs["device"]):
        return result
    # An operator that works in place returns its argument.
    given = zip(_leaves((host_args, host_kwargs)), _leaves((args, kwargs)), strict=True)
    originals = {id(view): tensor for view, tensor in given}
    return _mapped(
        lambda t: (originals[id(t)] if id(t) in originals else _on_npu(t)) if isinstance(t, torch.Tensor) else t,
        result,
    )


def _matmul_backward(grad, a, b, mask):
    if a.dim() == 1:
        da, db = _matmul_backward(grad.unsqueeze(-2), a[None], b, mask)
        return da[0] if mask[0] else None, db
    da = (grad @ b.mT).sum_to_size(a.shape) if mask[0] else None
    return da, (a.mT @ grad).sum_to_size(b.shape) if mask[1] else None


def _addmm_to_float32(total, a, b, out_dtype, *, out, **factors):
    return torch.addmm(total, a.to(out_dtype), b.to(out_dtype), out=out, **factors)


# torch_npu has these where the CPU has none, or another.
HOST_KERNELS = {
    aten.addmm.dtype_out: _addmm_to_float32,
    aten.matmul_backward.default: _matmul_backward,
    # An assumption, which the patch `sampling` probes on the card: ties keep their order.
    aten.sort.default: lambda *args, **kwargs: torch.sort(*args, **kwargs, stable=True),
    aten.histc.default: lambda x, *args, **kwargs: torch.histc(x.double(), *args, **kwargs).to(x.dtype),
}


# PyTorch's pytree would take a third of the time of each operator.
def _leaves(tree):
    if isinstance(tree, (tuple, list, dict)):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(branch)]
    return [tree]


def _mapped(function, tree):
    if isinstance(tree, dict):
        return {name: _mapped(function, branch) for name, branch in tree.items()}
    if isinstance(tree, (tuple, list)):
        branches = [_mapped(function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return function(tree)


@functools.cache
def _can_decompose(func):
    return func._can_decompose()


def _is_npu(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "npu"


def _on_host(value):
    if not _is_npu(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    storage = value.untyped_storage()
    same_bytes = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=value.dtype).set_(same_bytes, value.storage_offset(), value.shape, value.stride())


def _on_npu(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="npu")
    _on_host(copy).copy_(tensor)
    return copy


if __name__ == "__main__":  # runs a command, with the rig in each of its Python processes
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text("from rigs import ascend_device; ascend_device.install()")
        path = os.pathsep.join(filter(None, [folder, str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"PYTHONPATH": path}))
