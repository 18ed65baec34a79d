"""Capture and replay of any callable, on a device whose backend has `graphs`."""

import collections
import contextlib
import functools
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel._context import entered
from accel._dispatch._conditions import CaptureOnCpu
from accel._registry._discovery import registry
from accel._registry._hooks import Capture
from accel._report._refusal import Refusal
from accel._support._log import Unavailable

Inputs = dict[str, Any]
_pools: dict[torch.device, Any] = {}  # the graph that keeps each device's pool of memory alive
_users: collections.Counter[torch.device] = collections.Counter()
_lock = threading.RLock()
_CAPTURE_TAKES_THE_GENERATOR = torch.__version__ < (2, 13)  # type: ignore[operator]

if hasattr(os, "register_at_fork"):  # a child must not inherit a held lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def graphs_for(device_type: str) -> Capture | None:
    return next((b.graphs for b in registry().backends if b.device_type == device_type and b.graphs), None)


class Graph:
    """Records `run(inputs)`, whose tensors are on `device`. Raises if it cannot be recorded.

    To `screen` its operators for those that involve the host takes three times as long as to record them.
    """

    output: Any

    def __init__(self, run: Callable[[Inputs], Any], inputs: Inputs, device: torch.device, screen: bool = True) -> None:
        self._layout = layout_of(inputs)
        self._tensors = {name: value.clone() for name, value in inputs.items() if isinstance(value, Tensor)}
        inputs, outputs = inputs | self._tensors, []

        def launch() -> None:
            with _watched(device, screen):
                outputs.append(run(inputs))

        capture = graphs_for(device.type)
        assert capture
        if device.type == "cpu":
            _require_one_backend(capture)
        with _undisturbed():
            self._replay = capture(launch, device)
        self.output = outputs.pop()

    def takes(self, inputs: Inputs) -> bool:
        return layout_of(inputs) == self._layout

    def replay(self, inputs: Inputs) -> None:
        """Fills `output` anew."""
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])
        self._replay()


def _watched(device: torch.device, screen: bool) -> Any:
    if device.type == "cpu":  # whose recorder does its own refusing, and has no stream that says it is capturing
        return entered(CaptureOnCpu())
    return _StayOnDevice(device) if screen else contextlib.nullcontext()


def _require_one_backend(capture: Capture) -> None:
    """No driver stands between a CPU kernel and its memory, so a backend can record only its own."""
    for backend in registry().backends:
        if backend.device_type == "cpu" and backend.graphs is not capture:
            raise Unavailable(Refusal("unsupported", backend.name, "has CPU kernels that a graph cannot record"))


def layout_of(inputs: Inputs) -> Inputs:
    return {name: (value.shape, value.dtype) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def capture_stream(new_graph: Callable[[], Any], run: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Captures a function into a graph, on a device whose streams and graphs have the same interface as CUDA's.

    Bind the first argument with `functools.partial`, and pass the result as `Backend.graphs`.

    Args:
        new_graph: A function that returns an empty graph, such as `torch.cuda.CUDAGraph`.
        run: The function whose kernel launches are captured.
        device: The device that it runs on.

    Returns:
        A function that replays the graph.
    """
    try:
        graph = _record(new_graph(), run, device, _pool(new_graph, device))
    except BaseException as error:
        _pools.pop(device, None)  # the allocator may still be recording into it
        if isinstance(error, Exception):
            # A capture that the driver breaks off leaves the random generator unusable until another one ends.
            with contextlib.suppress(Exception):
                _record_nothing(new_graph(), device)
        raise

    def replay() -> None:
        with torch.inference_mode():  # see `_record`
            graph.replay()

    return replay


def _pool(new_graph: Callable[[], Any], device: torch.device) -> Any:
    """One for all of a device's graphs, of which only one is replayed at a time. A capture can neither use nor free
    what the allocator has cached, so with a pool for each, those of past graphs would pile up."""
    if device not in _pools:
        keeper, api = new_graph(), getattr(torch, device.type)
        if _CAPTURE_TAKES_THE_GENERATOR and hasattr(keeper, "register_generator_state"):
            with torch.inference_mode(False):  # see `_record`. This graph stays, and others must be able to follow it
                keeper.register_generator_state(api.default_generators[device.index])
        _pools[device] = _record_nothing(keeper, device)
    return _pools[device].pool()


def _record_nothing(graph: Any, device: torch.device) -> Any:
    """But for one launch, since PyTorch warns of an empty graph."""
    return _record(graph, lambda: torch.zeros(1, device=device), device)


def _record(graph: Any, run: Callable[[], object], device: torch.device, pool: object = None) -> Any:
    """`torch.cuda.graph` would also wait for the device and empty its cache, which takes longer than the capture."""
    api = getattr(torch, device.type)
    stream, side = api.current_stream(device), _side_stream(device)
    side.wait_stream(stream)
    with api.stream(side):
        try:
            # All graphs write the seed to one tensor. Older PyTorch made it in the mode of whichever came first.
            with torch.inference_mode():
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # a data loader may pin memory
            run()
            graph.capture_end()
        except BaseException:  # Ctrl-C can come between any two of those
            if api.is_current_stream_capturing():
                with contextlib.suppress(Exception):
                    graph.capture_end()
            raise
    stream.wait_stream(side)
    return graph


@functools.cache  # the matmul library keeps a workspace for each stream
def _side_stream(device: torch.device) -> Any:
    return getattr(torch, device.type).Stream(device)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Autocast would hand out casts that it frees later, and a collection could destroy some other graph."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


class _StayOnDevice(TorchDispatchMode):
    """Stops at an operator that involves the host. The driver would too, but PyTorch does not recover from that."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = device.type

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _involves_the_host(func, tree_leaves((args, kwargs)), self.device_type):
            raise Unavailable(
                Refusal("unsupported", str(func), "involves the host, so it cannot be captured in a graph")
            )
        return func(*args, **kwargs)


def _involves_the_host(func: Any, arguments: list[Any], device_type: str) -> bool:
    name, tensors = func.overloadpacket.__name__, [each for each in arguments if isinstance(each, Tensor)]
    places = {each.type for each in arguments if isinstance(each, torch.device)}
    places |= {t.device.type for t in tensors if t.dim() or not t.is_cpu or "copy" in name}  # not Python's numbers
    if len(places) > 1:
        return True
    if device_type not in places:  # a graph would keep what the host has drawn
        return torch.Tag.nondeterministic_seeded in func.tags
    if name in ("index", "index_put", "index_put_"):
        return any(t.dtype == torch.bool for t in tensors[1:])
    if name == "is_nonzero" or (name, len(arguments)) == ("where", 1):  # under inference_mode, these come whole
        return True
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Around each call that draws random numbers on the device, and may capture."""
    with _lock:
        _users[device] += 1
    try:
        yield
    finally:
        with _lock:
            _users[device] -= 1


@contextlib.contextmanager
def alone(device: torch.device, rewinds: bool = False) -> Iterator[Refusal | None]:
    """Yields None if no other thread is using the device, and lets no call of `using` begin.

    Before PyTorch 2.13, another thread gets an error if it draws a random number during a capture. Whoever `rewinds`
    the generator would silently repeat that thread's numbers, so then even one that is waiting for something counts.
    """
    with _lock:
        if _users[device] > 1:
            yield Refusal("unsupported", "another call", "of generate was running on the same device")
        elif (rewinds or _CAPTURE_TAKES_THE_GENERATOR) and _has_other_threads(waiting_too=rewinds):
            yield Refusal("unsupported", "another thread", "may have been using the device at the same time")
        else:
            yield None


def _has_other_threads(waiting_too: bool) -> bool:
    """PyTorch does not tell who uses a device. So this looks for threads in the code of modules that import it."""
    for thread, top in sys._current_frames().items():
        modules = [frame.f_globals for frame, _ in traceback.walk_stack(top)]
        # Threads with none but PyTorch's own code serve another thread: they pin memory, or wait for the compiler.
        users = [each for each in modules if "torch" in each and not each.get("__name__", "").startswith("torch.")]
        if thread != threading.get_ident() and users and (waiting_too or "torch" in top.f_globals):
            return True
    return False
