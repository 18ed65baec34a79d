"""All that a module's results depend on besides its inputs: its weights and buffers, its settings, and PyTorch's.

Optimisers and weight syncs write through `.data`, which leaves no trace, so each call reads all the weights again.
The state goes by content and not by identity. So a reference model shares the entries of an equal, frozen encoder.
"""

import enum
import functools
import hashlib
import io
import pickle
import threading
import weakref
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from accel._internal import PLAIN_TYPES, Store, as_function, is_trusted, package_of, why_not_all_tolerated
from accel.ops._digest import digest_each
from accel.patches.quantised import SCRATCH, stored
from accel.patches.transformers.module_guards import one_of_each_class
from accel.plugin import Refusal, Unavailable, is_plain

# The guards have seen to hooks, wrappers and dropout. The others matter only to a backward, or to loading.
_IGNORED = {
    *vars(nn.Module()),
    *("forward", "_old_forward", "_hf_hook", "_is_hf_initialized", "_require_grads_hook", "_require_grads_hooks"),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_output_capturing_hooks_installed"),
    "get_input_embeddings",  # which ms-swift sets. The guards see to any method that a forward calls.
}
# Their objects are their attributes, and their functions depend only on their arguments.
_LIBRARIES = {"transformers", "peft", "bitsandbytes", "torchao", "compressed_tensors"}
_HOMES_OF_FUNCTIONS = {*_LIBRARIES, "torch", "fla", "causal_conv1d", "builtins"}
_lock = threading.Lock()
_by_weights: weakref.WeakValueDictionary[bytes, Store] = weakref.WeakValueDictionary()
_in_use: weakref.WeakKeyDictionary[nn.Module, dict[bool, Store]] = weakref.WeakKeyDictionary()
_in_progress: "weakref.WeakSet[State]" = weakref.WeakSet()
Weights = Mapping[nn.Module, Mapping[str, Tensor]]


class State:
    """Of `module`, which has passed the guards, for a call on `device` with these `options`.

    Raises `Unavailable` if the module holds something that cannot be compared. `instead` has tensors to read in the
    place of some parameters.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, options: Mapping[str, object], instead: Weights | None = None
    ) -> None:
        self._module, self._device, self._instead = module, device, instead or {}
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        self._call = sorted(options.items()), device, autocast, _matmul_precision()
        self.settings, self._tensors = _describe(module, self._call, self._instead)
        """Every key of an entry must include them."""
        self.has_changed, self._thread = False, threading.get_ident()
        with _lock:
            _in_progress.add(self)

    def digests(self) -> Tensor:
        """Of the weights, on the device. The caller brings them to the host along with its own."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in self._tensors:
            by_device.setdefault(tensor.device, []).append(tensor)
        return torch.cat([digest_each(tensors).to(self._device) for tensors in by_device.values()])

    def needs_gradients(self) -> bool:
        """Also for a weight that is no parameter, such as the views that FSDP1 sets."""
        return any(tensor.requires_grad for tensor in self._tensors)

    def store(self, digests: Tensor, spills: bool = False, of_shards: bool = False) -> Store:
        """That of these weights. It lives until no module that is alive was last called with them.

        A module keeps two, since FSDP2 may leave its weights gathered in one call and sharded in the next.
        """
        with _lock:
            store = _by_weights.setdefault(hashed(digests), Store(spills))
            _in_use.setdefault(self._module, {})[of_shards] = store
        return store

    def holds(self) -> bool:
        """Whether the settings have been the same whenever anyone looked, and still are."""
        try:
            self.has_changed = (
                self.has_changed or _describe(self._module, self._call, self._instead)[0] != self.settings
            )
        except (Unavailable, RuntimeError):  # the second if a table grows meanwhile
            self.has_changed = True
        return not self.has_changed


def look_at_other_threads() -> None:
    """When a thread calls a model. It may have switched adapters for that, and switch back before their calls end."""
    with _lock:
        states = [state for state in _in_progress if state._thread != threading.get_ident()]
    for state in states:
        if state.holds() and why_not_all_tolerated(state._module, "reshape", state._module):
            state.has_changed = True


def hashed(values: Tensor) -> bytes:
    return hashlib.sha256(values.numpy().tobytes()).digest()


def _describe(model: nn.Module, call: object, instead: Weights) -> tuple[bytes, list[Tensor]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    # Under the policy by which the guards have just brought these up to date.
    code = [str(stock.code.replacements) for stock, _ in one_of_each_class(model, "reshape")]
    description = _Description(modules)
    try:
        description.dump([call, code, [_holdings(*each, instead) for each in modules.items()]])
    except (ValueError, RecursionError) as error:
        raise Unavailable(Refusal("unsupported", "an attribute", "of the model contains itself")) from error
    if description.unknown:  # which is harmless if another library has only attached it
        relevant = _Description(modules)
        relevant.dump([_holdings(*each, instead, only_read=True) for each in modules.items()])
        if relevant.unknown:
            name = type(relevant.unknown[0]).__name__
            raise Unavailable(
                Refusal(
                    "unsupported", name, "is the type of an attribute of the model in which accel cannot detect changes"
                )
            )
    return hashlib.sha256(description.file.getbuffer()).digest(), description.tensors


def _matmul_precision() -> object:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn]
    if hasattr(torch.backends, "fp32_precision"):  # since PyTorch 2.9, whose older getters may raise
        return backends[0].fp32_precision, backends[1].matmul.fp32_precision
    return torch.get_float32_matmul_precision()


def _holdings(path: str, module: nn.Module, instead: Weights, only_read: bool = False) -> object:
    kind: type = type(module)
    own = {name: value for name, value in vars(module).items() if name not in _IGNORED}
    if only_read:
        own = {name: own[name] for name in own.keys() & _names_in(kind)}
    parameters = dict(stored(module._parameters))
    if module in instead:
        parameters.update(instead[module])
    return path, kind.__module__, kind.__name__, own, parameters, dict(stored(module._buffers))


@functools.lru_cache(maxsize=256)
def _names_in(kind: type) -> set[str]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [getattr(each, "fget", each) for each in members]
    for function in functions:  # which grows
        if type(function) is FunctionType and "__wrapped__" in vars(function):
            functions.append(vars(function)["__wrapped__"])
    return {name for each in functions if type(each) is FunctionType for name in each.__code__.co_names}


class _Description(pickle.Pickler):
    """Bytes that are equal for equal settings. Pickle walks the plain ones in C, and nothing ever loads the result."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.fast = True  # or the bytes would depend on which equal strings are one object
        self.tensors: list[Tensor] = []
        self.unknown: list[object] = []
        self._seen: dict[int, tuple[object, object]] = {id(each): (path, each) for path, each in modules.items()}

    def reducer_override(self, value: Any) -> Any:
        if value is slice:
            return NotImplemented
        if id(value) in self._seen:
            return slice, (self._seen[id(value)][0],)
        self._seen[id(value)] = len(self._seen), value
        return slice, (type(value).__name__, self._parts_of(value))

    def _parts_of(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._parts_of_tensor(value)
        if isinstance(value, type | enum.Enum | torch.dtype | torch.device | torch.Size | range):
            return repr(value)
        if isinstance(value, dict | list | tuple):  # a subclass
            return list(value.items() if isinstance(value, dict) else value)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        function: Any = as_function(value)
        if function is not value:
            return function, vars(value).get("forward")
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind in (FunctionType, BuiltinFunctionType) and package_of(value) in _HOMES_OF_FUNCTIONS:
            return value.__module__, value.__qualname__
        if package_of(kind) in _LIBRARIES and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            return _attributes(value)
        self.unknown.append(value)
        return None

    def _parts_of_tensor(self, tensor: Tensor) -> object:
        attributes = None
        if type(tensor) not in PLAIN_TYPES:
            if not is_trusted(type(tensor), "replay"):
                kind = type(tensor).__name__
                predicate = f"is a {kind}, in which accel cannot detect changes"
                raise Unavailable(Refusal("sharded" if kind == "DTensor" else "unsupported", "a weight", predicate))
            attributes = _attributes(tensor)  # a quantised weight's scales
            if hasattr(tensor, "__tensor_flatten__"):  # and its values too
                return str(tensor.dtype), tuple(tensor.shape), attributes
            with torch._C.DisableTorchFunctionSubclass():
                tensor = Tensor.detach(tensor)
        is_there = is_plain(tensor) and not tensor.is_meta and (tensor.untyped_storage().nbytes() or not tensor.numel())
        if not is_there or "ds_id" in vars(tensor):
            raise Unavailable(Refusal("sharded", "a weight", "is offloaded, or partitioned among the ranks"))
        self.tensors.append(tensor)
        return str(tensor.dtype), tuple(tensor.shape), attributes


def _attributes(holder: object) -> dict[str, object]:
    return {name: value for name, value in vars(holder).items() if name not in SCRATCH}
