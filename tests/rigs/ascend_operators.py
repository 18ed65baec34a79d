"""What CANN does for each `npu::` operator: its documented limits, then its formula, in fp32.

Written from CANN's pages and torch_npu's manual, and not from the backend's guards, so that the two check each other.
"""

from types import SimpleNamespace

import torch
import torch_npu
from torch.nn.functional import silu

from rigs.ascend_runtime import product
from rigs.formulas import gradients, require

CURRENT = {"A2", "A3", "950"}


def require_support(products, *tensors):
    require(product() in products, f"not listed for {product()}")
    dtypes = {torch.float32, torch.float16} | ({torch.bfloat16} if product() in CURRENT else set())
    require({t.dtype for t in tensors} <= dtypes, "dtype")


def _require_norm_rows(x):
    require(product() != "310P" or x.shape[-1] * x.element_size() >= 32, "rows of 32 bytes")


def npu_rms_norm(x, gamma, epsilon=1e-6):
    require_support({*CURRENT, "310P", "910A"}, x, gamma)
    require(2 <= x.dim() <= 8, "rank")
    require(gamma.shape == x.shape[-1:], "gamma's shape")
    require(gamma.dtype == x.dtype or (gamma.dtype == torch.float32 and product() in CURRENT), "gamma's dtype")
    _require_norm_rows(x)
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x.float() * rstd * gamma.float(), rstd


def npu_rms_norm_backward(dy, x, gamma, rstd):
    require_support({*CURRENT, "910A"}, dy, x, gamma)
    require((dy.shape, dy.dtype) == (x.shape, x.dtype), "dy is like x")
    normal, weighted = x.float() * rstd, dy.float() * gamma.float()
    dx = (weighted - normal * (weighted * normal).mean(-1, keepdim=True)) * rstd
    return dx, (dy.float() * normal).sum_to_size(gamma.shape)


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require_support({*CURRENT, "310P"}, x1, x2, gamma)
    _require_norm_rows(x1)
    require(1 <= x1.dim() <= 8 and x1.numel(), "rank, and not empty")
    require(x1.shape == x2.shape and gamma.shape == x1.shape[-1:], "shapes")
    require(x1.dtype == x2.dtype == gamma.dtype, "one dtype")
    total = x1.float() + x2.float()
    rstd = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return total * rstd * gamma.float(), rstd, total


def npu_add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, additional_output=False):
    require_support({*CURRENT, "310P"}, x1, x2, gamma, beta)
    _require_norm_rows(x1)
    require(x1.shape == x2.shape and gamma.shape == beta.shape == x1.shape[-1:], "shapes")
    require(x1.dtype == x2.dtype == gamma.dtype == beta.dtype, "one dtype")
    total = x1.float() + x2.float()
    variance, mean = torch.var_mean(total, -1, correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    y = (total - mean) * rstd * gamma.float() + beta.float()
    return y, mean, rstd, total if additional_output else torch.full_like(total, torch.nan)


def npu_add_layer_norm_backward(dy, x1, x2, rstd, mean, gamma, dsum):
    require_support(CURRENT, x1, x2, gamma)
    dy = torch.zeros_like(x1).float() if dy is None else dy.float()
    normal, weighted = (x1.float() + x2.float() - mean) * rstd, dy * gamma.float()
    dx = (weighted - weighted.mean(-1, keepdim=True) - normal * (weighted * normal).mean(-1, keepdim=True)) * rstd
    dx = dx if dsum is None else dx + dsum
    return dx, dx, (dy * normal).sum_to_size(gamma.shape), dy.sum_to_size(gamma.shape)


def npu_swiglu(x, dim=-1):
    require_support({*CURRENT, "310P"}, x)
    require(1 <= x.dim() <= 8, "rank")
    require(x.shape[dim] % 2 == 0, "even split")
    require(x.numel() and x.is_contiguous(), "contiguous and not empty")
    require(product() != "310P" or x.shape[dim:].numel() // 2 * x.element_size() % 64 == 0, "halves of 64 bytes")
    gate, up = x.float().chunk(2, dim)
    return silu(gate) * up


def npu_swiglu_backward(dy, x, dim=-1):
    npu_swiglu(x, dim)
    require(dy.is_contiguous() and dy.dtype == x.dtype, "contiguous dy of x's dtype")
    (gate, up), dy = x.float().chunk(2, dim), dy.float()
    return torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * silu(gate)], dim)


def _require_rotary(x, cos, sin, mode):
    require_support({*CURRENT, "310P", "910A"}, x, cos, sin)
    require(mode == "half", "only half mode is modelled")
    require(x.dim() == cos.dim() == 4 and cos.shape == sin.shape, "rank")
    require(x.numel() and x.shape[-1] % 2 == 0, "even width")
    jit = product() in ("310P", "910A") or not torch_npu.npu.is_jit_compile_false()
    require(not (jit and product() in ("A3", "950")), "JIT compilation")
    if product() == "950":
        require(x.shape[-1] <= 1024 and all(n in (1, m) for n, m in zip(cos.shape, x.shape, strict=True)), "shape")
        return
    layouts = {
        "BNSD": ["11SD", "B1SD", "BNSD"],
        "BSND": ["1S1D", "BS1D", "BSND"],
        "SBND": ["S11D", "SB1D", "SBND"],
    }

    def allows(layout, tables):
        size = dict(zip(layout, x.shape, strict=True))
        if tuple(cos.shape) not in [tuple(size.get(axis, 1) for axis in table) for table in tables]:
            return False
        if jit:
            return size["D"] == 128 and max(size["B"], size["N"]) <= 1000 and size["B"] * size["N"] <= 1024
        return size["D"] < 896 and max(size["B"], size["N"]) < 1000

    require(any(allows(layout, tables[:1] if jit else tables) for layout, tables in layouts.items()), "shape")


def npu_rotary_mul(x, cos, sin, rotary_mode="half", rotate=None):
    _require_rotary(x, cos, sin, rotary_mode)
    require(rotate is None, "a rotation matrix is not modelled")
    first, second = x.float().chunk(2, -1)
    # The vendor's wrapper casts the tables to x's dtype.
    return x.float() * cos.to(x.dtype).float() + torch.cat([-second, first], -1) * sin.to(x.dtype).float()


def npu_rotary_mul_backward(dy, x, cos, sin, rotary_mode="half"):
    _require_rotary(x, cos, sin, rotary_mode)
    require((dy.shape, dy.dtype) == (x.shape, x.dtype), "dy is like x")
    if product() in ("A2", "A3") and len(cos) > 1 and cos.shape != x.shape:  # BS1D or B1SD
        require(len(cos) < cos.shape[1] * cos.shape[2], "B < S")
    first, second = (dy.float() * sin.to(x.dtype).float()).chunk(2, -1)
    dx = dy.float() * cos.to(x.dtype).float() + torch.cat([second, -first], -1)
    # CANN is not given x unless the tables need gradients, so theirs are not to be relied on.
    return dx, torch.full_like(cos, torch.nan), torch.full_like(sin, torch.nan)


def npu_apply_rotary_pos_emb(query, key, cos, sin, layout="BSND", rotary_mode="half"):
    require_support({*CURRENT, "310P"}, query, key, cos, sin)
    require((layout, rotary_mode) == ("BSND", "half"), "only BSND and half mode are modelled")
    require(query.dim() == 4 and query.shape[3] == key.shape[3] and query.shape[3] in (64, 128), "heads of 64 or 128")
    require(cos.shape == sin.shape == (*query.shape[:2], 1, query.shape[3]), "tables with q's B and S")
    require(query.shape[:2] == key.shape[:2] and query.dtype == key.dtype == cos.dtype == sin.dtype, "k is like q")
    heads, size = query.shape[2] + key.shape[2], query.element_size()
    widened = query.dtype == torch.bfloat16
    buffer = 128 * (5 * heads * (4 if widened else size) + 4 * size + 8 * widened)
    require(product() not in ("A2", "A3") or buffer <= 192 * 1024, "all heads in the on-chip buffer")
    halves = (x.float().chunk(2, -1) for x in (query, key))
    return tuple(torch.cat([a, b], -1) * cos.float() + torch.cat([-b, a], -1) * sin.float() for a, b in halves)


def _attention(query, key, value, o):
    """`o` holds the operator's other arguments."""
    require_support(CURRENT, query, key, value)
    require(o.input_layout in ("TND", "BNSD", "BSND"), "only TND, BNSD and BSND are modelled")
    require(query.dim() == key.dim() == len(o.input_layout) and key.shape == value.shape, "rank, and v is like k")
    if o.input_layout == "BSND":
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    require(o.keep_prob == 1 and o.pse is None, "dropout and position bias are not modelled")
    require(query.dtype == key.dtype == value.dtype and 1 <= query.shape[-1] <= 512, "dtype and head size")
    require(o.head_num == query.shape[1] <= 256 and o.head_num % key.shape[1] == 0, "heads")
    compressed = o.atten_mask is not None and o.sparse_mode in (2, 3)  # without a mask, the mode is ignored
    if compressed:
        require(torch.equal(o.atten_mask, torch.ones(2048, 2048, dtype=torch.bool).triu(1)), "the causal mask")

    def attend(q, k, v):
        k, v = (t.float().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for t in (k, v))
        scores, hidden = q.float() @ k.mT * o.scale, o.atten_mask
        if compressed:
            rows, columns = scores.shape[-2:]
            hidden = torch.ones(rows, columns, dtype=torch.bool).triu(1 + (columns - rows) * (o.sparse_mode == 3))
        return (scores if hidden is None else scores.masked_fill(hidden, -1e30)).softmax(-1) @ v

    if o.input_layout != "TND":
        require(len(query) == len(key), "one batch size")
        result = attend(query, key, value)
        return result.transpose(1, 2) if o.input_layout == "BSND" else result
    q_ends, k_ends = list(o.actual_seq_qlen), list(o.actual_seq_kvlen)
    require(len(q_ends) == len(k_ends) <= 1024, "at most 1024 sequences")
    for ends, tokens in ((q_ends, query), (k_ends, key)):
        require(ends[0] > 0 and ends == sorted(ends) and ends[-1] == len(tokens), "running totals with no leading 0")
    pairs = (query, q_ends), (key, k_ends), (value, k_ends)
    pieces = (t.transpose(0, 1).tensor_split(ends[:-1], 1) for t, ends in pairs)
    return torch.cat(list(map(attend, *pieces)), 1).transpose(0, 1)


def _named(operator, args, kwargs):
    parameters = getattr(torch.ops.npu, operator).default._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return SimpleNamespace(**{parameter.name: parameter.default_value for parameter in parameters} | given)


def npu_fusion_attention(*args, **kwargs):
    """The other outputs are for the vendor's backward alone."""
    return _attention(*args[:3], _named("npu_fusion_attention", args, kwargs)), ...


def npu_fusion_attention_grad(*args, **kwargs):
    options = _named("npu_fusion_attention_grad", args, kwargs)
    options.scale = options.scale_value
    _attention(*args[:3], options)
    return *gradients(lambda *qkv: _attention(*qkv, options), args[:3], args[3]), ...


npu_fusion_attention_v3, npu_fusion_attention_grad_v3 = npu_fusion_attention, npu_fusion_attention_grad


def npu_fused_infer_attention_score(query, key, value, **options):
    o = _named("npu_fused_infer_attention_score", (), options)
    require_support(CURRENT, query, key, value)
    require(query.dtype == key.dtype == value.dtype != torch.float32, "one dtype, bf16 or fp16")
    if o.input_layout == "TND":  # which only vllm-ascend's own tower asks for, so its limits are not modelled
        require(o.atten_mask is None and o.block_table is None, "in TND, no mask or paged cache is modelled")
        require(list(o.actual_seq_lengths) == list(o.actual_seq_lengths_kv), "as many keys as queries")
        pieces = (t.float().transpose(0, 1).tensor_split(o.actual_seq_lengths[:-1], 1) for t in (query, key, value))
        results = [(q @ k.mT * o.scale).softmax(-1) @ v for q, k, v in zip(*pieces, strict=True)]
        return torch.cat(results, 1).transpose(0, 1), ...
    modelled = {"atten_mask", "num_heads", "num_key_value_heads", "scale", "input_layout"}
    require(options.keys() <= modelled, "otherwise, only a mask is modelled")
    require(o.input_layout == "BNSD" or (o.input_layout == "BNSD_BSND" and query.shape[2] > 1), "the layout")
    require(all(t.dim() == 4 and t.is_contiguous() for t in (query, key, value, o.atten_mask)), "4-D and contiguous")
    (batch, heads, tokens, width), (kv_heads, keys) = query.shape, key.shape[1:3]
    require(key.shape == value.shape == (batch, kv_heads, keys, width), "k is like q, and v is like k")
    require((o.num_heads, o.num_key_value_heads or o.num_heads) == (heads, kv_heads), "the counts of heads")
    require(heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64, "heads")
    require(batch <= 65536 and width <= 512 and width % 16 == 0, "sizes")
    require(max(tokens, keys) <= (262144 if tokens == 1 else 20971520), "lengths")
    require((o.atten_mask.dtype, o.atten_mask.shape) == (torch.bool, (batch, 1, tokens, keys)), "a mask for each query")
    require(not o.atten_mask.all(-1).any(), "a visible key for each query")
    scores = (query.float().view(batch, kv_heads, -1, width) @ key.float().mT * o.scale).view(
        batch, heads, tokens, keys
    )
    weights = scores.masked_fill(o.atten_mask, -1e12).softmax(-1).view(batch, kv_heads, -1, keys)
    out = (weights @ value.float()).view(query.shape)
    return out if o.input_layout == "BNSD" else out.transpose(1, 2), ...


def scatter_update_(data, indices, updates, axis):
    require_support({*CURRENT, "910A"}, data, updates)
    require(data.dim() == 4 and axis == -2 and data.is_contiguous(), "only a contiguous cache in BNSD is modelled")
    tokens = updates.shape[2]
    require((updates.dtype, updates.shape) == (data.dtype, data[:, :, :tokens].shape), "tokens like the cache's")
    require(indices.dtype in (torch.int32, torch.int64) and indices.shape == data.shape[:1], "an index for each row")
    require(indices.nbytes + 224 <= 192 << 10, "indices that fit in the on-chip buffer")
    positions = indices.long().view(-1, 1, 1, 1) + torch.arange(tokens).view(-1, 1)
    require(0 <= positions.min() <= positions.max() < data.shape[2], "indices in bounds, which CANN does not check")
    return data.scatter(2, positions.expand_as(updates), updates)


def _require_cross_entropy(x, target, options):
    require_support(CURRENT, x)
    require(x.dim() == 2 and 0 < len(x) <= 200_000 and target.shape == x.shape[:1], "shapes")
    require(target.dtype == torch.int64 and 0 <= target.min() <= target.max() < x.shape[1], "targets in [0, C)")
    plain = options.reduction == "none" and options.weight is None and not options.label_smoothing
    require(plain, "only the plain loss of each row is modelled")


def npu_cross_entropy_loss(x, target, *args, **kwargs):
    _require_cross_entropy(x, target, _named("npu_cross_entropy_loss", (x, target, *args), kwargs))
    logprobs = x.float().log_softmax(1)
    return -logprobs.gather(1, target[:, None])[:, 0], logprobs, ...


def npu_cross_entropy_loss_backward(dy, logprobs, target, *args, **kwargs):
    options = _named("npu_cross_entropy_loss_backward", (dy, logprobs, target, *args), kwargs)
    _require_cross_entropy(logprobs, target, options)
    require((dy.shape, dy.dtype) == (target.shape, logprobs.dtype), "a gradient for each row")
    return (logprobs.float().exp() - torch.nn.functional.one_hot(target, logprobs.shape[1])) * dy[:, None]


def npu_fused_linear_online_max_sum(x, weight, target, vocab_start_index, vocab_end_index, return_logits=False):
    require_support(CURRENT, x, weight)
    require(x.dtype == weight.dtype != torch.float32, "one dtype, bf16 or fp16")
    require(x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1] <= 65534 and len(weight), "shapes")
    require(target.dtype in (torch.int32, torch.int64) and target.shape == x.shape[:1], "a target for each row")
    require(0 <= vocab_start_index <= vocab_end_index < vocab_start_index + len(weight), "the vocabulary's range")
    require(return_logits, "only the branch that returns the logits is modelled")
    logits = (x.float() @ weight.float().T).to(x.dtype)  # the kernel takes its sums from the rounded logits
    largest = logits.float().amax(1)
    # Whether the range includes its end differs between the kernel and the manual, so what rests on it is not modelled.
    unknown = torch.full_like(largest, torch.nan), torch.full([(len(x) + 7) // 8], 255), torch.full_like(target, -1)
    return largest, (logits.float() - largest[:, None]).exp().sum(1), *unknown, logits


def npu_fused_cross_entropy_loss_with_max_sum(logits_max, sum_exp_logits, predicted_logits, *, vocab_parallel_logits):
    by_row, logits = (logits_max, sum_exp_logits, predicted_logits), vocab_parallel_logits
    require_support(CURRENT, logits)
    require(logits.dim() == 2 and all(t.shape == logits.shape[:1] for t in by_row), "shapes")
    require(all(t.dtype == torch.float32 for t in by_row), "fp32 for the maximum, the sum and the predicted logit")
    softmax = (logits.float() - logits_max[:, None]).exp() * sum_exp_logits.reciprocal()[:, None]
    return sum_exp_logits.log() - predicted_logits, softmax


def npu_grouped_matmul(xs, weights, *, group_list, split_item, group_type, group_list_type=0):
    (x,), (weight,) = xs, weights
    require_support(CURRENT, x, weight)
    require(product() != "950" or x.dtype != torch.float32, "no fp32 on the 950")
    require(split_item in (2, 3) and group_list_type in (0, 1), "only one output, and dense group lists, are modelled")
    require(group_list_type == 0 or len(group_list) > 1, "more than one count")
    require(x.dtype == weight.dtype and group_list.dtype == torch.int64 and len(group_list) <= 1024, "dtypes, groups")
    ends = group_list.cumsum(0) if group_list_type == 1 else group_list
    require((ends.diff() >= 0).all() and ends[-1] == x.shape[group_type // 2], "groups that cover x")
    bounds = ends[:-1].tolist()
    if group_type == 0:
        require(x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous()), "dense or transposed")
        return torch.cat([a @ b for a, b in zip(x.float().tensor_split(bounds), weight.float(), strict=True)])
    require(group_type == 2 and x.T.is_contiguous() and weight.is_contiguous(), "x transposed, and the weight not")
    pairs = zip(x.float().tensor_split(bounds, 1), weight.float().tensor_split(bounds), strict=True)
    return torch.stack([a @ b for a, b in pairs])


def _require_moe(*tensors):
    require_support(CURRENT, *tensors)
    require(all(t.dtype == torch.bfloat16 and t.dim() == 2 for t in tensors), "matrices in bf16")


def npu_moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    _require_moe(tokens)
    require(indices.dtype in (torch.int32, torch.int64), "integer indices")
    require(indices.shape[1] <= 512 and not (num_out_tokens or padded_mode), "indices")
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort()


def npu_moe_token_permute_grad_v2(dy, places, tokens, dtype, k, padded_mode=False):
    _require_moe(dy)
    return dy.float()[places.long()].unflatten(0, (tokens, k)).sum(1)


def _unpermuted(places, rows, probs):
    return (rows.float()[places.long()].unflatten(0, probs.shape) * probs.float()[..., None]).sum(1)


def _npu_moe_token_unpermute(rows, places, probs, padded_mode=False, restore_shape=None):
    _require_moe(rows, probs)
    require(places.dtype == torch.int32 and not padded_mode, "the permutation's own map")
    return _unpermuted(places, rows, probs), ...


def npu_moe_token_unpermute(*args):
    return _npu_moe_token_unpermute(*args)[0]


def npu_moe_token_unpermute_grad_v2(dy, places, count, dtype, probs, padded_mode, restore_shape, rows):
    return npu_moe_token_unpermute_grad(rows, dy, places, probs)


def npu_moe_token_unpermute_grad(rows, dy, places, probs):
    _require_moe(dy, rows, probs)
    return gradients(lambda rows, probs: _unpermuted(places, rows, probs), (rows, probs), dy)


def npu_gather_backward(dy, shape, dim, index, sparse):
    return dy.new_zeros(shape).scatter_add_(dim, index, dy)


def repeat_interleave_backward_int(dy, x, repeats, dim):
    return dy.unflatten(dim % x.dim(), (-1, repeats)).sum(dim % x.dim() + 1)


def npu_format_cast(x, acl_format, **_):
    require(acl_format in (0, 2), "only the plain formats, NCHW and ND, are modelled")
    return x


def npu_dtype_cast(x, dtype):
    return x.to(dtype)


_npu_dtype_cast = npu_dtype_cast_backward = _npu_dtype_cast_backward = npu_dtype_cast


def matmul_double_backward(of_grad_a, of_grad_b, grad, a, b, needed):
    """The gradients of `grad`, `a` and `b`, given those of the two that `matmul_backward` made of them."""
    of_grad_a = torch.zeros_like(a) if of_grad_a is None else of_grad_a
    of_grad_b = torch.zeros_like(b) if of_grad_b is None else of_grad_b
    of_a, of_b = (grad @ of_grad_b.mT).sum_to_size(a.shape), (of_grad_a.mT @ grad).sum_to_size(b.shape)
    return of_grad_a @ b + a @ of_grad_b, of_a, of_b
