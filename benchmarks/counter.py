"""Count what a model would do on a card, without doing it.

An operator on a large float tensor only allocates its result, which takes address space and no memory. Token
ids, masks and grids are computed, so control flow is the real one. Triton launches are counted and dropped. No
module is hooked, since a hook would make fusions step aside.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 1 << 16  # elements
_MATMUL = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution", "_scaled_dot_product")
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "scalar_tensor", "promote_types")
_WAIT_FOR_THE_DEVICE = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "masked_scatter_backward",
    "equal",
    "bincount",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Of their first argument, these touch only as much as they return, or nothing, or only as much as they are given.
_GATHER = {"index", "index_select", "embedding", "gather", "nll_loss_forward"}
_OVERWRITE = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_SCATTER = {"index_put_", "_index_put_impl_", "index_add_"}
# How often Liger's in-place kernels go over their leading tensors. Any other tensor of a launch counts once.
_PASSES = {
    "_triton_rope": [2, 2],
    "_swiglu_backward_kernel": [1, 2, 2],
    "liger_cross_entropy_kernel": [3],
    "element_mul_kernel": [2],
}


@contextlib.contextmanager
def counting(model: torch.nn.Module) -> Iterator[collections.Counter[str]]:
    """Yields running totals of launches, bytes moved outside matmul and attention, bytes saved, and syncs."""
    totals = collections.Counter(launches=0, bytes_moved=0, bytes_saved=0, host_syncs=0)
    storages = weakref.WeakSet(t.untyped_storage() for t in (*model.parameters(), *model.buffers()))
    tolist = Tensor.tolist

    def save(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage() not in storages:
            storages.add(tensor.untyped_storage())
            totals["bytes_saved"] += tensor.untyped_storage().nbytes()
        return tensor.detach()

    def counted_tolist(tensor: Tensor) -> Any:  # on the CPU, this goes around the dispatcher
        totals["host_syncs"] += 1
        with _disable_current_modes():
            return tolist(tensor)

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        sizes, passes = [_bytes(t) for t in _tensors((args, kwargs))], _PASSES.get(kernel.fn.__name__, [])
        totals.update(
            launches=1, bytes_moved=sum(sizes) + sum(n * (p - 1) for n, p in zip(sizes, passes, strict=False))
        )

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):
            stack.enter_context(mock.patch("triton.runtime.JITFunction.run", launch))
        stack.enter_context(mock.patch.object(Tensor, "tolist", counted_tolist))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor))
        stack.enter_context(_Operators(totals))
        yield totals


class _Operators(TorchDispatchMode):
    def __init__(self, totals: collections.Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.totals = totals

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(_NO_LAUNCH):
            self.totals["host_syncs"] += name in _WAIT_FOR_THE_DEVICE
            return func(*args, **kwargs)
        inputs = _tensors(args)
        by_mask = name in _INDEXING and any(t.dtype == torch.bool for t in _tensors(args[1]))
        hollow = name.startswith(_MATMUL) or any(t.is_floating_point() and t.numel() > _LARGE for t in inputs)
        result = _without_values(func, name, args, kwargs) if hollow else func(*args, **kwargs)

        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        self.totals.update(launches=1, host_syncs=int(name in _WAIT_FOR_THE_DEVICE or by_mask or unsized))
        if not name.startswith(_MATMUL):
            self.totals["bytes_moved"] += _traffic(name, list(map(_bytes, inputs)), sum(map(_bytes, _tensors(result))))
        return result


def _traffic(name: str, inputs: list[int], written: int) -> int:
    if name in _GATHER:
        return 2 * written + sum(inputs[1:])
    if name in _SCATTER:
        return sum(inputs[1:]) + inputs[-1]
    if name == "nll_loss_backward":
        return written
    return sum(inputs[name in _OVERWRITE :]) + written


def _without_values(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    if name == "equal":
        return True
    if name == "masked_select":
        return args[0].new_empty(int(args[1].sum()) * (args[0].numel() // args[1].numel()))
    if name in _INDEXING:  # a meta tensor cannot be indexed by a mask
        indices = [i.nonzero().unbind(1) if i is not None and i.dtype == torch.bool else [i] for i in args[1]]
        args = (args[0], [index for group in indices for index in group], *args[2:])
    args, kwargs = tree_map_only(Tensor, lambda t: _like(t, "meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    result = tree_map_only(Tensor, _on_host, func(*args, **kwargs))
    if name == "topk":  # every expert gets its share of the tokens
        result[1].copy_(torch.arange(result[1].numel()).view_as(result[1]) % args[0].shape[-1])
    return result


def _on_host(model: Tensor) -> Tensor:
    tensor = _like(model, "cpu")
    return tensor if tensor.is_floating_point() and tensor.numel() > _LARGE else tensor.zero_()


def _like(model: Tensor, device: str) -> Tensor:
    return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=device)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
