"""Which chip has which operator.

The source is each operator's README in CANN's ops-nn and ops-transformer, since torch_npu's own manual lags behind
them. Only the first 910, which CANN's pages have dropped, follows that manual.
"""

import functools
import re
from typing import NamedTuple

import torch
import torch_npu

_FAMILIES = {
    r"Ascend910B\d": "A2",
    r"Ascend910_93": "A3",
    r"Ascend950": "950",
    r"Ascend310P": "310P",
    r"Ascend910(A|B|Pro[AB]|PremiumA)?\b": "910A",  # a bare 910B is of the first generation too
    r"Ascend310(B|\b)": "310",
}
# The older families have these alone. The others have every operator that accel calls.
_OPERATORS = {
    "310P": {
        "npu_rms_norm",
        "npu_add_rms_norm",
        "npu_add_layer_norm",
        "npu_swiglu",
        "npu_rotary_mul",
        "npu_apply_rotary_pos_emb",
    },
    "910A": {"npu_rms_norm", "npu_rotary_mul"},
    "310": set(),
}
unlisted: set[str] = set()  # those that calls have met


class Chip(NamedTuple):
    name: str
    family: str
    """`unlisted` for a chip that is newer than the table."""

    def has(self, operator: str) -> bool:
        return self.family not in _OPERATORS or operator in _OPERATORS[self.family]


@functools.cache
def chip(device: torch.device) -> Chip:
    name = torch_npu.npu.get_device_name(device)
    for pattern, family in _FAMILIES.items():
        if re.match(pattern, name):
            return Chip(name, family)
    unlisted.add(name)
    return Chip(name, "unlisted")
