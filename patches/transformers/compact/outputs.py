"""The tensors in a model's output and in its cache, and which of them were computed from which."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.patches.transformers.caches import cache_in

Name = tuple[str, int, int]  # the field; 0 for the output, or the cache's layer from 1; and the place in the field


class Outputs:
    """A tensor that stands in two places, as the last hidden state does, has the first one's name."""

    def __init__(self, output: Any, with_the_cache: bool = True) -> None:
        # The output itself would warn of the name that it no longer has.
        cache = cache_in(dict(output)) if with_the_cache else None
        self._tables: list[Any] = [output, *map(vars, getattr(cache, "layers", ()))]
        self._names: dict[int, Name] = {}
        self.tensors: dict[Name, Tensor] = {}
        for number, table in enumerate(self._tables):
            for field, value in table.items():
                for index, tensor in enumerate(tree_leaves(value)):
                    if isinstance(tensor, Tensor) and id(tensor) not in self._names:
                        name = self._names[id(tensor)] = field, number, index
                        self.tensors[name] = tensor

    def count_with_gradients(self) -> int:
        return sum(tensor.requires_grad for tensor in self.tensors.values())

    def replace(self, new: Callable[[Name, Tensor], Tensor]) -> None:
        """One by one, so that a prefill does not hold its cache twice."""
        made = functools.cache(lambda name: new(name, self.tensors.pop(name)))
        for table in self._tables:
            for field in list(table):
                table[field] = tree_map_only(Tensor, lambda tensor: made(self._names[id(tensor)]), table[field])


def nearest_sources(tensors: Mapping[Name, Tensor]) -> dict[Name, list[Name]]:
    """In the order of their making: for each, those that it was computed from, other than by way of another."""
    nodes: dict[Name, Any] = {name: tensor.grad_fn for name, tensor in tensors.items()}
    names = sorted(nodes, key=lambda name: nodes[name]._sequence_nr())
    # A set of the tensors is a number, with a bit for each.
    bits = {(nodes[name], tensors[name].output_nr): 1 << place for place, name in enumerate(names)}
    behind: dict[Any, int] = {}
    for node in _made_since(nodes[names[0]], list(nodes.values())) if names else ():
        found = (bits.get(edge, 0) | behind.get(edge[0], 0) for edge in node.next_functions)
        behind[node] = functools.reduce(operator.or_, found, 0)

    def among(chosen: int) -> list[Name]:
        return [name for place, name in enumerate(names) if chosen >> place & 1]

    sources = {}
    for name in names:
        every = behind.get(nodes[name], 0)
        further = functools.reduce(operator.or_, (behind.get(nodes[each], 0) for each in among(every)), 0)
        sources[name] = among(every & ~further)
    return sources


def _made_since(first: Any, roots: list[Any]) -> list[Any]:
    """The nodes of the graph behind `roots` that came after `first`, in their order."""
    start, orders = first._sequence_nr(), {}
    while roots:
        node = roots.pop()
        if node is not None and node not in orders and (order := node._sequence_nr()) > start:
            orders[node] = order
            roots += [each for each, _ in node.next_functions]
    return sorted(orders, key=orders.__getitem__)
