"""The vision tower. Its patch can go once transformers itself runs one kernel there on every device."""

from types import ModuleType

from accel._op import FLOATS
from accel._splice import Splice, splice
from accel.ops._rotary import rotary_qk
from accel.patches.callees import stock_rotate_half
from accel.patches.families import Family


def fuse_rotary(family: Family, module: ModuleType) -> Splice:
    """Stock copies q and k to fp32 and back, around ten operators."""
    return splice(
        module,
        "apply_rotary_pos_emb_vision",
        fingerprint="d583e2414ef5",
        guard="rotate_half is stock_rotate_half and q.dtype in floats",
        fused="return rotary_qk(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2), True)",
        otherwise="rotate_half has been replaced, or the input is not fp32, bf16 or fp16",
        helpers={"stock_rotate_half": stock_rotate_half(module), "floats": FLOATS, "rotary_qk": rotary_qk},
    )
