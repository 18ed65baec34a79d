"""Whether a model would still compute what it did: when its graph was captured, or in a forward that is repeated."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from accel._internal import is_container
from accel.patches.quantised import SCRATCH, holders_of_state, stored
from accel.patches.transformers.module_guards import one_of_each_class, why_not_stock_code
from accel.plugin import why_not_tolerated

# Few of these bear on a step. With adapters, to look at them all would take longer than the device's step does.
_PYTORCHS_TABLES = vars(nn.Module()).keys() - {"training"}
_UNWATCHED = {*_PYTORCHS_TABLES, "in_features", "out_features", "_is_hf_initialized"}  # these only describe the weights
_SETTINGS = {bool, int, float, str}


class Snapshot:
    """All that the modules of `model` hold: weights, adapters and their scales, hooks and settings; and their code.

    Values may change in place, since a graph reads them anew.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._modules, self._code = list(model.modules()), one_of_each_class(model, "replay")
        why_not_stock_code(self._code)  # which brings what it has found up to date
        self._replacements = self._current_replacements()
        self._device_type = device.type
        self._classes, self._autocast = list(map(type, self._modules)), self._current_autocast()
        self._tables: list[Any] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        for module in self._modules:
            tables: list[Any] = [
                stored(each) for each in (module._parameters, module._buffers, module._modules) if each
            ]
            if not is_container(module):
                own = {name: value for name, value in vars(module).items() if name not in _UNWATCHED}
                self._watch(vars(module), own)
                tables += [module._forward_pre_hooks, module._forward_hooks]
                tables += [value for value in own.values() if isinstance(value, dict | list)]
            for table in tables:
                self._watch(table)
        for table in (all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks, vars(model.config)):
            self._watch(table)
        self._holders = holders_of_state(self._modules)
        self._held = list(map(vars, self._holders))  # `torch.utils.swap_tensors` exchanges these whole
        for table in self._held:
            self._watch(table, [key for key in table if key not in SCRATCH])
        self._sizes, self._items = list(map(len, self._tables)), list(self._current_items())
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._addresses = self._current_addresses()
        self._memory = [t.untyped_storage() for t in self._tensors]  # for the replay that comes before the check

    def _watch(self, table: Any, keys: Collection[Any] | None = None) -> None:
        """The size of a dict or list, and what it holds under `keys`, or under all."""
        if keys is None:
            keys = table if isinstance(table, dict) else range(len(table))
        self._tables.append(table)
        self._owners += [table] * len(keys)
        self._keys += keys

    def _current_items(self) -> Iterator[Any]:
        return map(operator.getitem, self._owners, self._keys)

    def _current_addresses(self) -> list[object]:
        """With the shapes and strides, since `.data` may be set to a view that begins where the tensor did."""
        with torch._C.DisableTorchFunctionSubclass():  # or each quantised weight would run Python
            return [list(map(read, self._tensors)) for read in (Tensor.data_ptr, Tensor.size, Tensor.stride)]

    def _current_replacements(self) -> list[object]:
        return [stock.code.replacements for stock, _ in self._code]

    def _current_autocast(self) -> object:
        return torch.is_autocast_enabled(self._device_type), torch.get_autocast_dtype(self._device_type)

    def outline(self) -> list[object]:
        """Equal for two snapshots if the model would run the same operators. It keeps nothing of the model alive."""
        kinds = [(t.dtype, t.shape, t.device) for t in self._tensors]
        settings = [item if type(item) in _SETTINGS else type(item) for item in self._items]
        return [self._keys, settings, kinds, self._autocast, list(map(str, self._replacements))]

    def holds(self) -> bool:
        """This runs for each token, while the device is busy with the replay, so its long loops are all in C."""
        try:
            return (
                list(map(len, self._tables)) == self._sizes
                and all(map(operator.is_, self._current_items(), self._items))
                and all(map(operator.is_, map(vars, self._holders), self._held))
                and self._current_addresses() == self._addresses
                and list(map(type, self._modules)) == self._classes
                and self._current_autocast() == self._autocast
                and not why_not_stock_code(self._code)
                and self._current_replacements() == self._replacements
                and not any(why_not_tolerated(module, "replay") for _, module in self._code)
            )
        except KeyError:
            return False
