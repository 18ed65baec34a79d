"""The text layer. Each patch can go once transformers itself runs one kernel there on every device."""

from types import ModuleType

from torch import Tensor

from accel import ops
from accel._op import FLOATS
from accel._splice import Splice, splice
from accel.ops._rotary import rotary_qk
from accel.patches.callees import is_bare, stock_rotate_half, stock_silu_forwards
from accel.patches.families import Family


def fuse_norm(family: Family, module: ModuleType) -> Splice:
    """Stock takes eight operators and fp32 copies. One class serves the layer, final, q and k norms."""
    return splice(
        module,
        f"{family.norm}.forward",
        fingerprint="11441300081e",
        guard="norm_fits(hidden_states, self.weight)",
        fused="return rms_norm(hidden_states, self.weight, self.variance_epsilon)",
        otherwise="the input is not fp32, bf16 or fp16, or the weight is not a vector of its width",
        helpers={"norm_fits": _norm_fits, "rms_norm": ops.rms_norm},
    )


def _norm_fits(x: Tensor, weight: Tensor) -> bool:
    # Stock rounds float64 to fp32 and broadcasts any weight; the op does neither.
    return x.dtype in FLOATS and weight.dim() == 1 and weight.shape[0] == x.shape[-1]


def fuse_mlp(family: Family, module: ModuleType) -> Splice:
    """Stock writes and saves the activation. The projections are still called, so adapters and hooks run."""
    return splice(
        module,
        f"{family.mlp}.forward",
        pattern="OUT = self.down_proj(self.act_fn(self.gate_proj(X)) * self.up_proj(X))",
        guard="is_bare(self.act_fn, silu_forwards)",
        fused="OUT = self.down_proj(swiglu(self.gate_proj(X), self.up_proj(X)))",
        otherwise="the activation is not SiLU, or is hooked or wrapped",
        helpers={"is_bare": is_bare, "silu_forwards": stock_silu_forwards(), "swiglu": ops.swiglu},
    )


def fuse_rotary(family: Family, module: ModuleType) -> Splice:
    """Stock takes ten operators. mRoPE is already in cos and sin, which the model builds once per forward."""
    return splice(
        module,
        "apply_rotary_pos_emb",
        pattern="""
            Q_OUT = Q * COS + rotate_half(Q) * SIN
            K_OUT = K * COS + rotate_half(K) * SIN
        """,
        guard="rotate_half is stock_rotate_half",
        fused="Q_OUT, K_OUT = rotary_qk(Q, K, COS, SIN, False)",
        otherwise="rotate_half has been replaced",
        helpers={"stock_rotate_half": stock_rotate_half(module), "rotary_qk": rotary_qk},
    )
