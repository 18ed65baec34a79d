"""The hooks that choose which saved tensors go to the host, and mark where each block begins and ends."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike `torch.compiler.disable`, it imports no compiler until called
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from accel._dispatch._conditions import is_capturing, is_plain, transform
from accel._support._log import warn_once
from accel.parallel import _transfers
from accel.parallel._transfers import Batch, Lane, Unpack, keep

_NPU_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW. In the others, strides do not tell where an element is.


def offload_activations(module: nn.Module) -> "Offloading":
    """Keeps the activations that a module saves for its backward in pinned host memory, to free device memory.

    The activations are fetched back shortly before the backward needs them. The device holds those of at most two
    blocks, and none between the forward and the backward. Parameters, buffers and CPU tensors are not moved. The
    gradients do not change.

    Args:
        module: The module to offload, such as the vision encoder. Its blocks are the entries of its outermost
            `nn.ModuleList` and `nn.Sequential` containers that have submodules of their own.

    Returns:
        A handle whose `remove()` method stops the offloading. The handle is also a context manager, which stops the
        offloading on exit.

    Raises:
        TypeError: If `module` is not a module, or is a container without a forward.
        RuntimeError: If the activations of this module are already offloaded.

    Example::

        with accel.parallel.offload_activations(model.model.visual):
            model(**batch).loss.backward()
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"offload_activations takes a module, such as the vision encoder, not a {type(module).__name__}"
        )
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(f"a {type(module).__name__} has no forward. Give offload_activations the module that holds it")
    if any(isinstance(getattr(hook, "__self__", None), _Hooks) for hook in module._forward_pre_hooks.values()):
        raise RuntimeError("this module's activations are offloaded already")
    hooks = _Hooks()
    # Ours are the innermost, so that FSDP2 has gathered the weights, and has not yet freed them.
    handles = [
        module.register_forward_pre_hook(hooks.begin),
        module.register_forward_hook(hooks.end, prepend=True, always_call=True),
    ]
    for block in dict.fromkeys(_blocks(module)):
        handles.append(block.register_forward_pre_hook(hooks.enter_block))
        handles.append(block.register_forward_hook(hooks.leave_block, prepend=True))
    return Offloading(hooks, handles)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList):
            if any(True for _ in child.children()):  # a hook on a lone layer would keep it from being fused
                yield child
        else:
            yield from _blocks(child)


class Offloading:
    """The handle that `offload_activations` returns. As a context manager, it calls `remove` on exit."""

    def __init__(self, hooks: "_Hooks", handles: list[RemovableHandle]) -> None:
        self._hooks, self._handles = hooks, handles

    def remove(self) -> None:
        """Stops the offloading. The backward of a forward that has already run still works."""
        for handle in self._handles:
            handle.remove()
        self._hooks.end()
        self._hooks.lanes.clear()

    def __enter__(self) -> "Offloading":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class _Hooks:
    def __init__(self) -> None:
        self.lanes: dict[object, Lane] = {}
        """By compute stream."""
        self._forwards: dict[int, _Forward] = {}
        """By thread."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hooks, ()  # a copy of the module gets streams and pages of its own

    @_disable_dynamo
    def begin(self, module: nn.Module, args: Any) -> None:
        self.end()  # Ctrl-C passes by even a hook that is always called
        if torch.is_grad_enabled() and not transform():
            forward = self._forwards[threading.get_ident()] = _Forward(self.lanes)
            forward.note_weights(module)
            forward.saving.__enter__()

    @_disable_dynamo
    def enter_block(self, block: nn.Module, args: Any) -> None:
        if forward := self._forwards.get(threading.get_ident()):
            forward.send()
            forward.note_weights(block)
        elif torch.is_grad_enabled() and not transform() and torch._C._current_graph_task_id() == -1:  # no recompute
            warn_once(
                "a block is not offloaded, because it ran outside a call of the module given to offload_activations. "
                "If a wrapper such as PEFT's calls the forward of that module directly, offload the wrapper instead"
            )

    @_disable_dynamo
    def leave_block(self, *_: object) -> None:
        if forward := self._forwards.get(threading.get_ident()):
            forward.send()

    @_disable_dynamo
    def end(self, *_: object) -> None:
        if forward := self._forwards.pop(threading.get_ident(), None):
            forward.saving.__exit__()
            forward.close()


class _Forward:
    """One call of the module."""

    def __init__(self, lanes: dict[object, Lane]) -> None:
        self.saving = saved_tensors_hooks(self._pack, lambda unpack: unpack())
        self._lanes = lanes
        self._weights: set[int] = set()
        self._filling: dict[Lane, Batch] = {}
        self._sent: dict[Lane, Batch] = {}

    def note_weights(self, module: nn.Module) -> None:
        tensors = (*module.parameters(), *module.buffers())
        self._weights.update(tensor.untyped_storage()._cdata for tensor in tensors if is_plain(tensor))

    def send(self) -> None:
        while self._filling:
            lane, batch = self._filling.popitem()
            with lane.lock:
                lane.send(batch)
            self._sent[lane] = batch

    def close(self) -> None:
        self.send()
        while self._sent:
            lane, _ = self._sent.popitem()
            with lane.lock:
                lane.finish()

    @_disable_dynamo
    def _pack(self, tensor: Tensor) -> Unpack:
        streams = _transfers.streams_of(tensor.device)
        if streams is None or not _is_movable(tensor) or self._is_weight(tensor) or is_capturing(tensor.device):
            return keep(tensor)
        compute = streams.current_stream(tensor.device)
        if compute not in self._lanes:
            self._lanes[compute] = Lane(streams, compute)
        lane = self._lanes[compute]
        if lane not in self._filling:
            self._filling[lane] = Batch(lane, previous=self._sent.get(lane))
        return self._filling[lane].add(tensor)

    def _is_weight(self, tensor: Tensor) -> bool:
        """Or a view of one. It may be another module's, or gathered for a part of a block."""
        is_parameter = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        return is_parameter or tensor.untyped_storage()._cdata in self._weights


def _is_movable(tensor: Tensor) -> bool:
    """Whether its strides and its memory are all that there is to it."""
    if not is_plain(tensor) or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or not tensor.numel():
        return False
    return tensor.device.type != "npu" or torch.ops.npu.get_npu_format(tensor) in _NPU_PLAIN_FORMATS
