"""The flash-attn package, which needs a card to build, for transformers' own code around it.

On CUDA this calls the FlashAttention 2 that PyTorch has built in, and on the CPU SDPA for each sequence. An NPU needs
neither: transformers calls torch_npu's operator there.
"""

import contextlib
import itertools
import sys
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

from rigs.formulas import require


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    require(not causal or q.shape[1] in (1, k.shape[1]), "the stand-in has no causal mask over cached keys")
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    options = {"dropout_p": dropout_p, "is_causal": causal and q.shape[1] > 1, "scale": softmax_scale}
    return scaled_dot_product_attention(*heads_first, **options, enable_gqa=True).transpose(1, 2).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    bounds, longest = (cu_seqlens_q, cu_seqlens_k), (int(max_seqlen_q), int(max_seqlen_k))
    require(all((t.dtype, t.device) == (torch.int32, q.device) for t in bounds), "bounds in int32 on the device")
    if q.is_cuda:
        arguments = q, k, v, *bounds, *longest, dropout_p, causal, False
        return torch.ops.aten._flash_attention_forward(*arguments, scale=softmax_scale)[0]
    pieces = []
    for tensor, ends, most in zip((q, k), bounds, longest, strict=True):
        require((ends[0], ends[-1]) == (0, len(tensor)) and ends.diff().max() <= most, "bounds that fit the tokens")
        pieces.append(itertools.starmap(slice, itertools.pairwise(ends.tolist())))
    settings = dropout_p, softmax_scale, causal
    results = [flash_attn_func(q[None, i], k[None, j], v[None, j], *settings) for i, j in zip(*pieces, strict=True)]
    return torch.cat(results, 1)[0]


@contextlib.contextmanager
def as_the_implementation(model):
    """The model has FlashAttention 2 inside the context, in its text model and its vision encoder."""
    from transformers import modeling_flash_attention_utils as utils

    with contextlib.ExitStack() as stack:
        configs = {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
        for config in configs.values():
            stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", "flash_attention_2"))
        if next(model.parameters()).device.type != "npu":
            with_a_cache = [None] * hasattr(utils, "_flash_with_kvcache_fn")
            functions = flash_attn_func, flash_attn_varlen_func, *with_a_cache, utils._pad_input, utils._unpad_input
            stack.enter_context(mock.patch.object(utils, "_lazy_imports", return_value=functions))
        yield model


@contextlib.contextmanager
def searches():
    """Yields, for each call of FlashAttention, whether it was left to find the samples in the position ids."""
    from transformers import modeling_flash_attention_utils as utils

    found, stock = [], utils.fa_peft_integration_check

    def watch(*args, **kwargs):  # which is called first of all, and is no function that accel relies on
        caller = sys._getframe(1).f_locals
        found.append(caller["cu_seq_lens_q"] is None and caller["position_ids"] is not None)
        return stock(*args, **kwargs)

    with mock.patch.object(utils, "fa_peft_integration_check", watch):
        yield found
