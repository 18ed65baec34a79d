"""A graph holds launches and addresses, and none of the Python that chose them."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from accel._internal import is_container

# Few of these bear on a step. With adapters, to look at them all would take longer than the device's step does.
_PYTORCHS_TABLES = vars(nn.Module()).keys() - {"training"}


class Snapshot:
    """All that the modules of `model` hold: weights, adapters and their scales, hooks and settings.

    Values may change in place, since a graph reads them anew.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables: list[Any] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        for module in model.modules():
            tables: list[Any] = [table for table in (module._parameters, module._buffers, module._modules) if table]
            if not is_container(module):
                own = {name: value for name, value in vars(module).items() if name not in _PYTORCHS_TABLES}
                self._watch(vars(module), own)
                tables += [module._forward_pre_hooks, module._forward_hooks]
                tables += [value for value in own.values() if isinstance(value, dict | list)]
            for table in tables:
                self._watch(table)
        for table in (all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks, vars(model.config)):
            self._watch(table)
        self._sizes, self._items = list(map(len, self._tables)), list(self._current_items())
        self._tensors = [item for item in self._items if isinstance(item, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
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

    def holds(self) -> bool:
        """This runs for each token, while the device is busy with the replay, so its loops are all in C."""
        try:
            return (
                list(map(len, self._tables)) == self._sizes
                and all(map(operator.is_, self._current_items(), self._items))
                and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            )
        except KeyError:
            return False
