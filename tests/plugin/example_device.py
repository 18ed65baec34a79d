"""A device type named "example", as a vendor's extension of PyTorch would add it. Importing this registers it for good.

Its memory is the host's, its operators are the CPU's, and `capture` gives it graphs. torch 2.7 is too old for it.
"""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_launches = None  # a list, during a capture


def capture(run, device):
    """Records what `run()` launches, without executing it. Returns a function that replays that on the same memory."""
    global _launches
    launches = []
    _launches = launches
    try:
        run()
    finally:
        _launches = None

    @torch.inference_mode()  # which can write to tensors that were made in any mode
    def replay():
        for launch in launches:
            launch()

    return replay


def _run_operator(operator, *args, **kwargs):
    """Every operator that computes values comes here."""
    operator = operator.overloadpacket  # a number may come in place of a tensor, which takes another overload
    given = tree_leaves((args, kwargs))
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    run = operator if _launches is None else partial(_record, operator)
    results = run(*host_args, **host_kwargs)
    originals = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), given, strict=True))

    def on_device(result):
        if id(result) not in originals:
            return _alias(result)
        original = originals[id(result)]  # written in place, and perhaps resized
        return original if original.shape == result.shape else _alias(result, original)

    return tree_map_only(Tensor, on_device, results)


def _record(operator, *args, **kwargs):
    """Allocates the results, and leaves filling them to the replay. Raises if their shapes depend on values."""
    meta_args, meta_kwargs = tree_map_only(Tensor, partial(torch.empty_like, device="meta"), (args, kwargs))
    shapes = operator(*meta_args, **meta_kwargs)
    originals = dict(zip(map(id, tree_leaves((meta_args, meta_kwargs))), tree_leaves((args, kwargs)), strict=True))

    def allocate(like):
        if id(like) not in originals:
            return torch.zeros_like(like, device="cpu")
        original = originals[id(like)]
        return original if original.shape == like.shape else original.resize_(like.shape)

    results = tree_map_only(Tensor, allocate, shapes)

    def launch():
        for result, value in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
            if result is not value:
                result.copy_(value)

    _launches.append(launch)
    return results


def _copy(target, source, non_blocking=False):
    if _launches is not None and target.device != source.device:
        raise RuntimeError("a graph cannot copy to or from the host")
    return _run_operator(aten.copy_.default, target, source)


def _allocate(operator, *args, **kwargs):
    return _alias(operator(*args, **kwargs | {"device": "cpu"}))


def _resize(tensor, size, **kwargs):
    return _alias(_on_host(tensor).resize_(size, **kwargs), tensor)


def _alias(host, tensor=None):
    """Points a tensor on the device, by default a new one, at the memory of `host`."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory  # which lives as long as any view does
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())


def _on_host(value):
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    memory = value.untyped_storage().host
    return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())


_setup_privateuseone_for_python_backend(
    "example",
    SimpleNamespace(  # this becomes `torch.example`
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: _launches is not None,
        # Random operators draw from the CPU's generator, which `torch.manual_seed` has seeded already.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    ),
)
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_run_operator, "PrivateUse1")
_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
_kernels.impl("copy_", _copy)
_kernels.impl("resize_", _resize)
_kernels.impl("convolution_overrideable", partial(_run_operator, aten.convolution.default))
for _operator in (aten.empty.memory_format, aten.empty_strided.default):
    _kernels.impl(_operator, partial(_allocate, _operator))
for _operator in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
    _kernels.impl(_operator, partial(_operator.redispatch, _CPU))  # a view touches no memory
torch.library.impl("aten::_pin_memory", "CPU", lambda tensor, device=None: tensor.clone())  # any host memory will do
