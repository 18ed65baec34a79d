"""How the references and the kernels read the two forms of q, k and v: with an axis of tokens, and without."""

from torch import _VF, Tensor


def by_token(x: Tensor) -> Tensor:
    """As [rows, tokens, heads, head_dim]."""
    return x if x.dim() == 4 else x.unsqueeze(1)


def count_tokens(q: Tensor) -> int:
    """Of each row."""
    return q.shape[1] if q.dim() == 4 else 1


def token_stride(x: Tensor) -> int:
    return x.stride(1 if count_tokens(x) > 1 else 0)


def has_dense_tokens(x: Tensor) -> bool:
    """Whether each token is contiguous, and the tokens of all rows lie `token_stride` apart."""
    evenly_spaced = len(x) == 1 or x.stride(0) == count_tokens(x) * token_stride(x)
    return evenly_spaced and by_token(x)[0, 0].is_contiguous()


def hidden_by_token(q: Tensor, key_padding_mask: Tensor, position: Tensor) -> Tensor:
    """[rows, tokens, capacity], and true where a token does not see a key."""
    hidden, tokens = key_padding_mask[:, None], count_tokens(q)
    if tokens == 1:
        return hidden
    keys = _VF.arange(hidden.shape[2], device=hidden.device)
    return hidden | (keys > position[:, None, None] + keys[:tokens, None])
