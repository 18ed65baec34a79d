"""A device graph without the device: it records operators and Triton launches, and replays them without their Python.

As in a real graph, each keeps the numbers and the addresses that it was given, and a capture computes nothing. Where a
device would go on with whatever the memory holds, this raises.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel._decode import _graph

aten = torch.ops.aten
_NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_state = threading.local()
alive = weakref.WeakSet()


class Forbidden(RuntimeError):
    pass


def is_capturing():
    return getattr(_state, "graph", None) is not None


@dataclasses.dataclass
class Address:
    """Of a tensor that the graph does not own, and so does not keep alive."""

    storage: weakref.ref
    start: int
    dtype: torch.dtype
    layout: tuple

    @classmethod
    def of(cls, t):
        storage = t.untyped_storage()
        return cls(weakref.ref(storage), storage.data_ptr(), t.dtype, (t.storage_offset(), t.shape, t.stride()))

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.start:
            raise Forbidden("the graph uses a buffer that has been freed")
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class Graph:
    def __init__(self):
        self.launches, self.pool, self.overwritten, self.inside, self.broken = [], {}, [], False, False
        # As in older PyTorch, the graphs that are alive share a tensor for the seed, which the first of them made.
        self.device_seed = next((graph.device_seed for graph in alive), None)
        alive.add(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert not is_capturing()
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        if not getattr(_state, "on_side_stream", False):
            raise Forbidden("the default stream cannot be captured")
        if self.device_seed is None:
            self.device_seed = torch.empty(1)
        self.device_seed.fill_(0)
        self.seed, _state.graph = torch.get_rng_state(), self

    def capture_end(self):
        _state.graph = None
        with torch.inference_mode():
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)
            for tensor in self.pool.values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        self.overwritten = []
        torch.set_rng_state(self.seed)
        if self.broken:
            raise Forbidden("the capture was invalidated")

    def replay(self):
        self.device_seed.fill_(0)
        with torch.inference_mode(), torch._C._DisableAutocast():
            for launch, arguments, outputs in self.launches:
                args, kwargs = tree_map_only(Address, Address.tensor, arguments)
                results = _tensors(launch(*args, **kwargs))
                for place, output in outputs.items():
                    output.copy_(results[place])

    def forbid(self, what):
        self.broken = True
        raise Forbidden(f"{what} reads the device from the host")

    def dispatch(self, func, args, kwargs):
        if self.inside or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if _waits(func, args, kwargs):
            self.forbid(func)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if func.overloadpacket.__name__ == "npu_apply_rotary_pos_emb":  # in place, though its schema does not say so
            written = args[:2]
        return self.record(func, args, kwargs, written)

    def record(self, launch, args, kwargs, written):
        self.inside = True
        try:
            self.overwritten += [(t, t.clone()) for t in _tensors(written) if _key(t) not in self.pool]
            result = launch(*args, **kwargs)
            known = set(map(_key, _tensors((args, kwargs))))
            new = {place: t.detach() for place, t in enumerate(_tensors(result)) if _key(t) not in known}
            self.pool |= {_key(t): t for t in new.values()}
            if (new or written) and getattr(launch, "overloadpacket", None) not in _NO_LAUNCH:
                self.launches.append((launch, tree_map_only(torch.Tensor, self.argument, (args, kwargs)), new))
        finally:
            self.inside = False
        return result

    def argument(self, tensor):
        return tensor.detach() if _key(tensor) in self.pool or not tensor.numel() else Address.of(tensor)


def _key(tensor):
    return id(tensor.untyped_storage())


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _waits(func, args, kwargs):
    if func.overloadpacket in _INDEXING:
        return any(t.dtype == torch.bool for t in _tensors(args[1]))
    if func is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
        return True
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        assert isinstance(other, _Stream)


class _ToTheGraph(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _state.graph.dispatch(func, args, kwargs or {}) if is_capturing() else func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _on_stream(stream):
    _state.on_side_stream = True
    try:
        with _ToTheGraph():
            yield
    finally:
        _state.on_side_stream = False


def _read(method):
    """On the CPU, these go around the dispatcher."""

    def read(tensor, *args, **kwargs):
        if is_capturing() and not _state.graph.inside:
            _state.graph.forbid(method.__name__)
        return method(tensor, *args, **kwargs)

    return read


def _recorded(launch):
    def record(launcher, **tensors):
        if not is_capturing():
            return launch(launcher, **tensors)
        return _state.graph.record(functools.partial(launch, launcher), (), tensors, written=tensors)

    return record


def _require_the_same_parameters(api, real):
    """Whatever the rig accepts, so does the real one."""
    graph = getattr(real, "NPUGraph", None) or real.CUDAGraph
    pairs = [(getattr(Graph, name), getattr(graph, name)) for name in ("capture_begin", "capture_end", "replay")]
    pairs += [(ours, getattr(real, name)) for name, ours in api.items() if inspect.isfunction(ours)]
    for ours, theirs in pairs:
        names, real_names = (list(inspect.signature(each).parameters) for each in (ours, theirs))
        assert names == real_names[: len(names)], theirs


@contextlib.contextmanager
def installed(device_type):
    """For CPU tensors, or for those of the Ascend rig. Both draw from the CPU's random generator."""
    name = _graph.GRAPHS.get(device_type, "Graph")
    api = {
        name: Graph,
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": _on_stream,
        "is_current_stream_capturing": is_capturing,
        "mem_get_info": lambda device: (1, 1),
        "empty_cache": lambda: None,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device: torch.set_rng_state(new_state),
    }
    _require_the_same_parameters(api, getattr(torch, "cuda" if device_type == "cpu" else device_type))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(getattr(torch, device_type), create=device_type == "cpu", **api))
        stack.enter_context(mock.patch.dict(_graph.GRAPHS, {device_type: name}))
        for method in ("tolist", "numpy"):
            stack.enter_context(mock.patch.object(torch.Tensor, method, _read(getattr(torch.Tensor, method))))
        if "rigs.triton_interpreter" in sys.modules:
            from accel.backends.cuda.launch import Launcher

            stack.enter_context(mock.patch.object(Launcher, "launch", _recorded(Launcher.launch)))
        stack.callback(_graph._side_stream.cache_clear)
        yield
