"""A vision encoder that holds FSDP2's units. A rank sees only its shards, and the others need it in every gather.

So the ranks exchange digests of their shards on entry, and each then runs the encoder's body exactly once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from accel.ops._digest import digest_each
from accel.ops._digest.layout import SUMS
from accel.plugin import Refusal, Unavailable, is_plain


def units_in(tower: nn.Module) -> list[nn.Module]:
    """Not the encoder itself, whose hooks have gathered its weights by now."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    return [each for each in tower.modules() if each is not tower and hasattr(type(each), "_get_fsdp_state")]


class Shards:
    """What the units are about to compute with. Only what is alike on all ranks makes this raise `Unavailable`."""

    def __init__(self, units: Sequence[Any]) -> None:
        self.weights: dict[nn.Module, dict[str, Tensor]] = {}
        """By module and name: this rank's shard, or the whole weight while that is gathered."""
        self.settings: list[object] = []
        self._gathers: dict[Any, torch.device] = {}  # by process group
        try:
            for unit in units:
                self._add(unit._get_fsdp_state())
        except AttributeError as error:
            raise _unknown("is sharded by a kind or release of FSDP2 that accel does not support") from error
        if len({tuple(distributed.get_process_group_ranks(group)) for group in self._gathers}) > 1:
            raise _unknown("is sharded over different ranks from the other FSDP2 units")

    def _add(self, state: Any) -> None:
        if state._is_root is None or len(state._modules) > 1:
            raise _unknown("groups several modules under FSDP2, or is called before the FSDP2 root module")
        self.settings.append(repr(state._mp_policy))
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            group.wait_for_unshard()  # a prefetch has read the shards as they were then
            if group.is_sharded_post_forward:
                raise _unknown("has been resharded to fewer ranks (reshard_after_forward is a number)")
            if group.is_sharded:
                self._gathers[group.mesh_info.shard_process_group] = group.device
            for each in group.fsdp_params:
                module, name = each._module_info.module, each._module_info.param_name
                weight = each._sharded_param_data if group.is_sharded else module._parameters[name]
                if each.is_dtensor or not is_plain(weight):
                    raise _unknown("has a weight that is quantised, or split by tensor parallelism")
                self.weights.setdefault(module, {})[name] = weight
                self.settings.append((each.param_dtype, each.fsdp_placement.dim))

    @property
    def will_gather(self) -> bool:
        """If not, stock starts no collective here, so the other ranks may be anywhere."""
        return bool(self._gathers)

    def exchange(self, digests: Tensor | None) -> Tensor | None:
        """A row for each rank, on the host, unless some rank falls back. Such a rank gives None, and does not wait."""
        group, device = next(iter(self._gathers.items()))
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            mine = torch.zeros(SUMS, dtype=torch.int64, device=device)
            if digests is not None:
                mine.copy_(digest_each([digests])[0])
            rows = [torch.empty_like(mine) for _ in range(group.size())]
            distributed.all_gather(rows, mine, group)
        if digests is None:
            return None
        found = torch.stack(rows).cpu()
        return found if found.any(1).all() else None


def _unknown(predicate: str) -> Unavailable:
    return Unavailable(Refusal("sharded", "a unit of the vision encoder", predicate))
