"""A gated delta net's step over a few new tokens of each row: its convolution, and then its recurrence.

Both keep their state after each token, in a slot of its own, and start from any slot. So taking tokens back only
changes an index on the device. With one slot and one token, the state is updated in place.
"""

from torch import _VF, Tensor
from torch._C._nn import silu, softplus

from accel._dispatch._route import dispatch, register_op
from accel._registry._op import Op, at_least_float32
from accel.ops._delta_step import samples, validation
from accel.ops._delta_step.layout import L2_EPS


def conv_step(x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> Tensor:
    """The SiLU of a causal convolution of each channel.

    Args:
        x: [rows, tokens, channels], and so is the result.
        weight: [channels, window].
        states: [rows, slots, channels, window]: the latest inputs. Slot n gets those up to token n. It is contiguous,
            or would be with its last two axes swapped, as some releases of transformers leave it.
        last: [rows], in int64: the slot from which each row starts. None stands for the first.
    """
    result: Tensor = dispatch(CONV_STEP, x, weight, states, last)
    return result


def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    last: Tensor | None,
) -> Tensor:
    """The gated delta rule, with the L2 norms of q and k, and with its gates.

    Args:
        q: [rows, tokens, key_heads, key_dim]. Several of v's heads may share one.
        k: Like q.
        v: [rows, tokens, heads, value_dim], and so is the result.
        a: [rows, tokens, heads]. The state decays by exp(-exp(a_log) * softplus(a + dt_bias)).
        b: Like a. Its sigmoid is the strength of the update.
        a_log: [heads].
        dt_bias: [heads].
        states: [rows, slots, heads, key_dim, value_dim], contiguous. Slot n gets the state after token n, and the next
            token goes on from what was stored. So several tokens give what several steps would, in any dtype.
        last: As in `conv_step`.
    """
    result: Tensor = dispatch(DELTA_RULE_STEP, q, k, v, a, b, a_log, dt_bias, states, last)
    return result


def _conv_reference(x: Tensor, weight: Tensor, states: Tensor, last: Tensor | None) -> Tensor:
    inputs = _VF.cat([_chosen_slots(states, last)[..., 1:], x.transpose(1, 2)], 2)
    windows = inputs.unfold(2, weight.shape[1], 1).transpose(1, 2)
    states[:, : x.shape[1]] = windows
    # Not `conv1d`, which may round fp32 to 10 bits, and which an NPU cannot capture in a graph.
    sums = (windows * weight.to(at_least_float32(weight.dtype))).sum(3)
    return silu(sums.to(weight.dtype)).to(x.dtype).contiguous()


def _delta_rule_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    last: Tensor | None,
) -> Tensor:
    wide, by_key_head = at_least_float32(q.dtype), (q.shape[2], -1)
    log_decay = -a_log.to(wide).exp() * softplus(a.to(wide) + dt_bias)
    # An NPU runs this as it stands, so it is written for few launches, above all in the loop.
    both = _VF.stack([q, k]).to(wide)
    both = both * ((both * both).sum(4, keepdim=True) + L2_EPS).rsqrt()
    # Each of these broadcasts to [rows, tokens, key_heads, group, key_dim, value_dim].
    queries, keys = both[..., None, :, None]
    decay, strength = (t.unflatten(2, by_key_head)[..., None, None] for t in (log_decay.exp(), b.sigmoid()))
    values, slots = v.unflatten(2, by_key_head).unsqueeze(4), states.unflatten(2, by_key_head)
    stored, history, scaled_keys = _chosen_slots(slots, last), [], keys * strength
    for token in range(q.shape[1]):
        state = stored * decay[:, token]
        residual = values[:, token] - (state * keys[:, token]).sum(3, keepdim=True)
        history.append(_VF.addcmul(state, scaled_keys[:, token], residual))
        stored = history[-1].to(states.dtype)
    after = _VF.stack(history, 1)
    slots[:, : q.shape[1]] = after
    out: Tensor = (after * (queries * q.shape[3] ** -0.5)).sum(4)
    return out.flatten(2, 3).to(q.dtype)


def _chosen_slots(states: Tensor, last: Tensor | None) -> Tensor:
    if last is None:
        return states[:, 0]
    rows, slots = states.shape[:2]
    return states.flatten(0, 1).index_select(0, _VF.arange(0, rows * slots, slots, device=last.device) + last)


CONV_STEP = register_op(
    Op(
        name="conv_step",
        reference=_conv_reference,
        validate=validation.validate_conv,
        differentiable=(),
        writes=("states",),
        indices=("last",),
        traits=samples.conv_traits,
        probe=samples.conv_probe,
        samples=samples.conv_usual,
        bad_inputs=samples.conv_bad,
        workloads=samples.conv_workloads,
    )
)
DELTA_RULE_STEP = register_op(
    Op(
        name="delta_rule_step",
        reference=_delta_rule_reference,
        validate=validation.validate_rule,
        differentiable=(),
        writes=("states",),
        indices=("last",),
        traits=samples.rule_traits,
        probe=samples.rule_probe,
        samples=samples.rule_usual,
        bad_inputs=samples.rule_bad,
        workloads=samples.rule_workloads,
    )
)
