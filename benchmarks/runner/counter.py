"""Count what a model would do on a GPU or NPU, without doing it.

An operator on a large float tensor only allocates its result, which takes address space and no memory. Token
ids, masks and grids are computed, so control flow is the real one. Triton launches are counted and dropped. No
module is hooked, since a hook would make fusions fall back.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 1 << 16  # elements
_MATMUL = (
    *("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "_grouped_mm", "matmul", "linear", "convolution"),
    *("_scaled_dot_product", "_flash_attention"),
    *("npu_grouped_matmul", "npu_fusion_attention", "npu_fused_infer_attention", "npu_fused_linear"),
)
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
_SCATTER = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_update_"}
# The Triton kernels that are matmul or attention, by how their names begin. Shared prefixes use the first too.
_TRITON_MATMUL = ("decode_attention", "linear", "experts_project", "grouped_multiply", "grouped_outer")
# How often Liger's in-place kernels go over their leading tensors. Any other tensor of a launch counts once.
_PASSES = {
    "_triton_rope": [2, 2],
    "_swiglu_backward_kernel": [1, 2, 2],
    "liger_cross_entropy_kernel": [3],
    "element_mul_kernel": [2],
}
_ADDED_TO = {"lora_down_grad_kernel": "grad_x_ptr"}


@contextlib.contextmanager
def counting(model: torch.nn.Module, cached_tokens: int = 0) -> Iterator[collections.Counter[str]]:
    """Yields running totals of launches, bytes moved outside matmul and attention, bytes saved, and syncs.

    `peak_bytes` is the most that was allocated at once, beyond what existed before. With `cached_tokens`,
    `cache_bytes_copied` is what operators wrote from keys or values of at least that many tokens.
    """
    totals = collections.Counter(launches=0, bytes_moved=0, bytes_saved=0, host_syncs=0, peak_bytes=0)
    if cached_tokens:
        totals["cache_bytes_copied"] = 0
    storages = weakref.WeakSet(t.untyped_storage() for t in (*model.parameters(), *model.buffers()))
    host = _Host(totals, next(model.parameters()).is_cpu)

    def save(tensor: Tensor) -> Tensor:
        is_forward = torch._C._current_graph_task_id() == -1  # what a backward rebuilds, it drops at once
        if is_forward and tensor.untyped_storage() not in storages:
            storages.add(tensor.untyped_storage())
            totals["bytes_saved"] += tensor.untyped_storage().nbytes()
        return tensor.detach()

    def launch(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        if warmup:
            return
        totals["launches"] += 1
        if not kernel.fn.__name__.startswith(_TRITON_MATMUL):
            sizes, passes = [_bytes(t) for t in _tensors((args, kwargs))], _PASSES.get(kernel.fn.__name__, [])
            again = sum(n * (p - 1) for n, p in zip(sizes, passes, strict=False))
            named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            if named.get("ACCUMULATE"):  # it reads what it adds to
                again += sum(map(_bytes, _tensors(named.get(_ADDED_TO.get(kernel.fn.__name__, "")))))
            totals["bytes_moved"] += sum(sizes) + again

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):
            stack.enter_context(mock.patch("triton.runtime.JITFunction.run", launch))
        for name, method in host.methods().items():
            stack.enter_context(mock.patch.object(Tensor, name, method))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor))
        stack.enter_context(_Operators(totals, host, cached_tokens))
        yield totals


class _Host:
    """Which tensors are on the host. Where the CPU stands in for the device, those that derive from a `.cpu()`."""

    def __init__(self, totals: collections.Counter[str], shares_the_cpu: bool) -> None:
        self.totals, self.shares_the_cpu = totals, shares_the_cpu
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.storages if self.shares_the_cpu else tensor.is_cpu

    def runs(self, inputs: list[Tensor]) -> bool:
        if self.shares_the_cpu and any(t.dim() and self.holds(t) for t in inputs):
            return True  # the others came from a factory, which is taken for the device's
        return bool(inputs) and all(map(self.holds, inputs))

    def methods(self) -> dict[str, Any]:
        """For Tensor's, which on the CPU go around the dispatcher."""
        tolist, cpu, to = Tensor.tolist, Tensor.cpu, Tensor.to

        def read(method: Any, tensor: Tensor) -> Any:
            self.totals["host_syncs"] += not self.holds(tensor)
            with _disable_current_modes() if self.shares_the_cpu else self._uncounted():
                return method(tensor)

        def fetch(tensor: Tensor) -> Tensor:
            copy: Tensor = read(lambda t: cpu(t).clone(), tensor)
            self.storages.add(copy.untyped_storage())
            return copy

        def send(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not (self.shares_the_cpu and self.holds(tensor) and kwargs.get("non_blocking")):
                return to(tensor, *args, **kwargs)
            self.totals["launches"] += 1
            with _disable_current_modes():
                return tensor.clone()

        return {"tolist": lambda tensor: read(tolist, tensor), "cpu": fetch, "to": send}

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        before = self.totals.copy()
        yield
        self.totals.subtract(self.totals - before)


class _Operators(TorchDispatchMode):
    def __init__(self, totals: collections.Counter[str], host: _Host, cached_tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.totals, self.host, self.cached_tokens = totals, host, cached_tokens
        self.allocated = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = self._count(func, args, kwargs or {})
        given = {id(t.untyped_storage()) for t in _tensors((args, kwargs))}
        for storage in (t.untyped_storage() for t in _tensors(result) if not self.host.holds(t)):
            if id(storage) not in given:
                self._allocate(storage.nbytes())
                weakref.finalize(storage, self._allocate, -storage.nbytes())
        return result

    def _allocate(self, size: int) -> None:
        self.allocated += size
        self.totals["peak_bytes"] = max(self.totals["peak_bytes"], self.allocated)

    def _count(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        inputs = _tensors((args, [value for key, value in kwargs.items() if key != "out"]))
        if self.host.runs(inputs):
            result = func(*args, **kwargs)
            self.host.storages.update(t.untyped_storage() for t in _tensors(result))
            return result
        if func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(_NO_LAUNCH):
            self.totals["host_syncs"] += name in _WAIT_FOR_THE_DEVICE
            return func(*args, **kwargs)
        by_mask = name in _INDEXING and any(t.dtype == torch.bool for t in _tensors(args[1]))
        hollow = name.startswith(_MATMUL) or any(t.is_floating_point() and t.numel() > _LARGE for t in inputs)
        result = _without_values(func, name, args, kwargs) if hollow else func(*args, **kwargs)

        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        self.totals.update(launches=1, host_syncs=int(name in _WAIT_FOR_THE_DEVICE or by_mask or unsized))
        if inputs and inputs[0].device.type == "npu":
            self.totals.update(_inside_cann(name, args, kwargs))
        if not name.startswith(_MATMUL):
            written = sum(map(_bytes, _tensors(result)))
            self.totals["bytes_moved"] += _traffic(name, list(map(_bytes, inputs)), written)
            sources = inputs[1:] if func._schema.is_mutable else inputs
            if self.cached_tokens and any(t.dim() >= 4 and t.shape[-2] >= self.cached_tokens for t in sources):
                self.totals["cache_bytes_copied"] += written
        return result


def _inside_cann(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
    """What an operator launches and moves on an NPU beyond one matmul. The source is aclnn_addmm.cpp in ops-nn."""
    if name == "matmul_backward":  # a matmul for each gradient
        return {"launches": sum(args[3]) - 1}
    if name not in ("addmm", "addmm_") or kwargs.get("beta") == 0:
        return {}
    total, a = args[:2]
    if total.shape[:-1].numel() == 1 and name == "addmm":  # a bias is fused
        return {}
    if total.dtype != a.dtype:  # and so is the sum of 16-bit matmuls in fp32
        return {}
    from accel.backends.npu.chips import chip

    if a.dtype == torch.float32 or chip(a.device).family not in ("A2", "A3"):
        return {"launches": 1, "bytes_moved": 3 * _bytes(total)}
    # The matmul gives fp32. The matrix is cast to that, the two are summed, and the sum is cast back.
    return {"launches": 3, "bytes_moved": (6 + 12 + 6) * total.numel()}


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
    if name in _NPU_RESULTS:
        return _NPU_RESULTS[name](*args, **kwargs)
    if name == "masked_select":
        return args[0].new_empty(int(args[1].sum()) * (args[0].numel() // args[1].numel()))
    if name in _INDEXING:  # a meta tensor cannot be indexed by a mask
        indices = [i.nonzero().unbind(1) if i is not None and i.dtype == torch.bool else [i] for i in args[1]]
        args = (args[0], [index for group in indices for index in group], *args[2:])
    device = kwargs.get("device") or _tensors(args)[0].device
    args, kwargs = tree_map_only(Tensor, lambda t: _like(t, "meta"), (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    result = tree_map_only(Tensor, lambda t: _hollow(t, device), func(*args, **kwargs))
    if name == "topk":  # every expert gets its share of the tokens
        result[1].copy_(torch.arange(result[1].numel()).view_as(result[1]) % args[0].shape[-1])
    return result


def _of_add_layer_norm_backward(dy: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    dx, dweight = _hollow(x, x.device), x.new_zeros(x.shape[-1], dtype=torch.float32)
    return dx, dx, dweight, dweight.clone()


def _of_online_max_sum(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    by_row = [x.new_zeros(len(x), dtype=dtype) for dtype in (*[torch.float32] * 3, torch.uint8, target.dtype)]
    return *by_row, x.new_empty(len(x), len(weight))


def _of_loss_with_max_sum(largest: Tensor, *rest: Any, vocab_parallel_logits: Tensor) -> tuple[Tensor, ...]:
    return torch.zeros_like(largest), torch.empty_like(vocab_parallel_logits, dtype=torch.float32)


# torch_npu has no meta kernels for these.
_NPU_RESULTS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "npu_add_layer_norm_backward": _of_add_layer_norm_backward,
    "npu_fused_linear_online_max_sum": _of_online_max_sum,
    "npu_fused_cross_entropy_loss_with_max_sum": _of_loss_with_max_sum,
}


def _hollow(model: Tensor, device: torch.device) -> Tensor:
    tensor = _like(model, device)
    return tensor if tensor.is_floating_point() and tensor.numel() > _LARGE else tensor.zero_()


def _like(model: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=device)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.element_size() * math.prod(sizes)
