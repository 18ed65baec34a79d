"""Graphs for the CPU: a list of the C++ launches and PyTorch operators of a step, replayed without the Python between.

A capture skips the launches, and each operator that would change an older tensor. It runs the other operators, on
values that mean nothing, since their results are the memory that a replay fills.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey, TensorBase
from torch.utils._python_dispatch import TorchDispatchMode

from accel.backends.cpu.launch import Launch, recording
from accel.plugin import Refusal, Unavailable

# In bytes. An activation is far smaller, so this is reached where a step casts or unpacks its weights.
_MOST_HELD = 32 << 20
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# `tolist` and `numpy` are no operators, but each begins with `resolve_conj`.
_READERS = {"resolve_conj": "tolist() or numpy()", "_local_scalar_dense": "item()"}
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_LIFT = torch.ops.aten.lift_fresh.default
Call = Callable[[], object]


def capture(run: Callable[[], object], device: torch.device) -> Callable[[], None]:
    recorder = _Recorder()
    # Autograd would take composite operators apart before the recorder sees them, and `resolve_conj` is one.
    with torch._C._AutoDispatchBelowAutograd(), recorder, recording(recorder.steps):
        run()
    steps = recorder.steps

    @functools.cache
    def calls_for(threads: int) -> list[Call]:
        return [step.on(threads) if isinstance(step, Launch) else step for step in steps]

    def replay() -> None:
        # Autocast's casts are among the steps. Inference mode may write to tensors of either mode.
        with torch.inference_mode(), torch._C._DisableAutocast():
            for call in calls_for(torch.get_num_threads()):
                call()

    return replay


class _Kind(enum.Enum):
    COMPOSITE = enum.auto()
    VIEW = enum.auto()
    RESHAPES_IN_PLACE = enum.auto()
    WRITES = enum.auto()
    MAKES = enum.auto()


@functools.cache
def _kind_of(op: Any) -> _Kind:
    if reader := _READERS.get(op.overloadpacket.__name__):
        _refuse(reader, "reads a tensor's values")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    # Given a second tensor, as `narrow` may be, a view could depend on its values.
    if op.is_view and sum("Tensor" in str(each.type) for each in op._schema.arguments) == 1:
        return _Kind.VIEW
    if has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU):
        return _Kind.COMPOSITE
    if Tag.inplace_view in op.tags:
        return _Kind.RESHAPES_IN_PLACE
    return _Kind.WRITES if op._schema.is_mutable else _Kind.MAKES


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Launch | Call] = []
        self._made: dict[int, Tensor] = {}  # by `_memory_of`
        self._held = 0

    def __torch_dispatch__(self, op: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # the subclass then calls operators on plain tensors
        if op is _LIFT:  # from `torch.tensor`, whose result may be changed in place
            op = torch.ops.aten.clone.default
        kind, kwargs = _kind_of(op), kwargs or {}
        if kind is _Kind.VIEW:
            view = op(*args, **kwargs)
            if not isinstance(view, Tensor) or _is_alias_of(view, args[0]):  # `to` and `reshape` may copy
                return view
        if kind is _Kind.COMPOSITE:
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind is _Kind.RESHAPES_IN_PLACE:
            if _memory_of(args[0]) not in self._made:
                _refuse(op, "reshapes an existing tensor in place")
            return op(*args, **kwargs)
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        if _depends_on_values(op, named):
            _refuse(op, "reads a tensor's values")
        return (self._write if kind is _Kind.WRITES else self._make)(op, args, kwargs, named)

    def _write(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        schema = op._schema
        written = [named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        if not all(each.alias_info for each in schema.returns):
            _refuse(op, "changes one tensor and also creates another")
        if not _draws(op, named) and all(_memory_of(t) in self._made for t in _tensors_in(written)):
            _run(op, args, kwargs)  # it may fill indices, which have to be valid, or give `out` its shape
        self.steps.append(_bound(op, args, kwargs))
        results = written[: len(schema.returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _make(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        if _draws(op, named):
            _refuse(op, "draws random numbers")
        result = _run(op, args, kwargs)
        outputs, given = _tensors_in([result]), set(map(_memory_of, _tensors_in(named.values())))
        new = [(place, t.detach()) for place, t in enumerate(outputs) if _memory_of(t) not in given]
        for _, tensor in new:
            self._made[_memory_of(tensor)] = tensor
            self._held += tensor.nbytes
        if self._held > _MOST_HELD:
            raise Unavailable(Refusal("no gain", "a step", "creates large temporary tensors that a graph would keep"))
        if not new or op.overloadpacket.__name__ in _ALLOCATORS:
            return result
        call = _bound(op, args, kwargs)
        if isinstance(result, Tensor):
            self.steps.append(functools.partial(_fill_one, call, new[0][1]))
        else:
            self.steps.append(functools.partial(_fill, call, new))
        return result


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    if op.namespace == "aten":
        return op(*args, **kwargs)
    with _Recorder():  # a custom op is replayed whole, but its tags do not tell whether it reads values or draws
        return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _depends_on_values(op: Any, named: dict[str, Any]) -> bool:
    """Whether the result is a number, or has a shape, that a later replay may not have."""
    if op.overloadpacket is torch.ops.aten.index:
        return any(t.dtype in (torch.bool, torch.uint8) for t in _tensors_in(named["indices"]))
    return Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags


def _draws(op: Any, named: dict[str, Any]) -> bool:
    is_plain_attention = "scaled_dot_product" in op.name() and not named.get("dropout_p")
    return Tag.nondeterministic_seeded in op.tags and not is_plain_attention


def _refuse(subject: object, predicate: str) -> NoReturn:
    raise Unavailable(Refusal("unsupported", str(subject), f"{predicate}, so it cannot be captured in a graph"))


def _memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors_in(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _bound(op: Any, args: Any, kwargs: Any) -> Call:
    return functools.partial(op, *map(_as_it_is_now, args), **{name: _as_it_is_now(v) for name, v in kwargs.items()})


def _as_it_is_now(value: Any) -> Any:
    """A tensor may yet be reshaped in place."""
    if isinstance(value, list | tuple):
        return list(map(_as_it_is_now, value))
    return value.detach() if isinstance(value, Tensor) else value


def _fill_one(call: Callable[[], Any], output: Tensor) -> None:
    TensorBase.copy_(output, call())


def _fill(call: Call, outputs: list[tuple[int, Tensor]]) -> None:
    results = _tensors_in([call()])
    for place, output in outputs:
        TensorBase.copy_(output, results[place])
