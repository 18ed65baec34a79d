"""FlashAttention, the memory-efficient kernel and cuDNN's attention, with the roundings that tensor cores force.

The weights and their gradient are rounded to the inputs' dtype before each matmul. The gradients of keys and values are
rounded for each query head, and then summed over the group.
"""

import itertools

import torch

from rigs.cuda.formula import formula
from rigs.formulas import require

FROM_THE_FIRST_KEY, TO_THE_LAST_KEY = 1, 2  # how a causal mask is aligned, by the memory-efficient kernel's numbers


def attend(q, k, v, grad_out, scale, causal, bias=None):
    """On [..., heads, tokens, width]. Returns the result or, given its gradient, those of q, k and v."""
    dtype, group, scale = q.dtype, q.shape[-3] // k.shape[-3], scale or q.shape[-1] ** -0.5

    def rounded(t):
        return t.to(dtype).float()

    q, k, v = q.float(), *(t.float().repeat_interleave(group, -3) for t in (k, v))
    scores = scale * (q @ k.mT) if bias is None else scale * (q @ k.mT) + bias
    if causal:
        queries, keys = scores.shape[-2:]
        visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal == TO_THE_LAST_KEY else 0)
        scores = scores.where(visible, -torch.inf)
    powers = torch.exp(scores - scores.amax(-1, keepdim=True).clamp(min=-1e30))
    total = powers.sum(-1, keepdim=True).clamp(min=1)  # a query that sees no key gives zeros
    out = rounded(rounded(powers) @ v / total)
    if grad_out is None:
        return [out]

    weights, grad_out = powers / total, grad_out.float()
    grad_scores = rounded(weights * (grad_out @ v.mT - (grad_out * out).sum(-1, keepdim=True)))
    for_each_head = scale * (grad_scores.mT @ q), rounded(weights).mT @ grad_out
    return [scale * (grad_scores @ k), *(rounded(t).unflatten(-3, (-1, group)).sum(-3) for t in for_each_head)]


def attend_tokens_first(q, k, v, grad_out, *settings):
    swapped = [None if t is None else t.transpose(-2, -3) for t in (q, k, v, grad_out)]
    return [t.transpose(-2, -3) for t in attend(*swapped, *settings)]


def _sequences(offsets, tokens, longest):
    """A GPU checks none of this, and gives garbage."""
    require((offsets[0], offsets[-1]) == (0, len(tokens)), "offsets from 0 to the end")
    require(offsets.diff().max() <= longest, "no sequence beyond the longest length")
    starts = tokens.data_ptr(), *(stride * tokens.itemsize for stride in tokens.stride()[:2])
    require(not any(start % 16 for start in starts), "rows aligned for 128-bit loads")
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))


@formula("_flash_attention_forward", "_flash_attention_backward")
def flash(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, scale, grad_out=None, **_):
    require(not dropout_p, "the rig has no dropout in attention")
    settings = scale, is_causal and TO_THE_LAST_KEY
    if cum_seq_q is None:
        return attend_tokens_first(query, key, value, grad_out, *settings)
    _sequences(cum_seq_k, value, max_k)
    parts = [
        attend_tokens_first(query[q], key[k], value[k], None if grad_out is None else grad_out[q], *settings)
        for q, k in zip(_sequences(cum_seq_q, query, max_q), _sequences(cum_seq_k, key, max_k), strict=True)
    ]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


@formula("_scaled_dot_product_flash_attention_backward")
def flash_for_sdpa(query, key, value, grad_out, dropout_p, is_causal, scale, **_):
    require(not dropout_p, "the rig has no dropout in attention")
    return attend(query, key, value, grad_out, scale, is_causal and TO_THE_LAST_KEY)


@formula("_efficient_attention_forward", "_efficient_attention_backward")
def efficient(query, key, value, bias, cu_seqlens_q, dropout_p, custom_mask_type, scale, grad_out_=None, **_):
    require(not dropout_p and cu_seqlens_q is None, "the rig has no dropout or packing in this kernel")
    return attend_tokens_first(query, key, value, grad_out_, scale, custom_mask_type, bias)


@formula(
    "_cudnn_attention_forward",
    "_cudnn_attention_backward",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_cudnn_attention_backward",
)
def cudnn(query, key, value, attn_bias, dropout_p, is_causal, scale, grad_out=None, **_):
    require(not dropout_p and query.dim() == 4, "the rig has no dropout or packing in this kernel")
    return attend(query, key, value, grad_out, scale, is_causal and FROM_THE_FIRST_KEY, attn_bias)
