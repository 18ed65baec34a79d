"""The tensors in a model's output and in its cache, by name."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.patches.transformers.caches import cache_in
from accel.patches.transformers.compact.returned import Returned


class Outputs:
    """A tensor that stands in two places, as the last hidden state does, has the first one's name."""

    def __init__(self, output: Any) -> None:
        self._tables: list[Any] = [output, *map(vars, getattr(cache_in(output), "layers", ()))]
        self._names: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        for number, table in enumerate(self._tables):
            for field, value in table.items():
                for index, tensor in enumerate(tree_leaves(value)):
                    if isinstance(tensor, Tensor) and id(tensor) not in self._names:
                        name = self._names[id(tensor)] = f"{field} {number} {index}"
                        self.tensors[name] = tensor

    def spread(self, spread: Callable[[str, Tensor], Tensor], returned: Returned | None, ends: Collection[str]) -> None:
        """Puts `spread(field, tensor)` in the place of each tensor. `returned` is needed if there are gradients."""
        spreads = {name: partial(spread, name.split()[0]) for name in self.tensors}
        copies = returned.spread({n: (t, spreads[n]) for n, t in self.tensors.items()}, ends) if returned else {}

        def copy_of(tensor: Tensor) -> Tensor:
            name = self._names[id(tensor)]
            if name not in copies:  # one by one, so that a prefill does not hold its cache twice
                copies[name] = spreads[name](self.tensors.pop(name))
            return copies[name]

        for table in self._tables:
            for field in list(table):
                table[field] = tree_map_only(Tensor, copy_of, table[field])
