"""How the references and the kernels read the two forms of q, k and v: with an axis of tokens, and without."""

from torch import _VF, Tensor


def by_token(x: Tensor) -> Tensor:
    """As [rows, tokens, heads, head_dim]."""
    return x if x.dim() == 4 else x.unsqueeze(1)


class NewTokens:
    """Reads the q, k and v of `decode_attention`, which are `[batch, heads, head_dim]` or have a token axis second."""

    @staticmethod
    def count(x: Tensor) -> int:
        """Returns the number of new tokens in each sequence of `x`."""
        return x.shape[1] if x.dim() == 4 else 1

    @staticmethod
    def stride(x: Tensor) -> int:
        """Returns the stride from one token of `x` to the next, in elements."""
        return x.stride(1 if NewTokens.count(x) > 1 else 0)

    @staticmethod
    def are_dense(x: Tensor) -> bool:
        """Returns whether each token of `x` is contiguous, and the tokens of all sequences are evenly spaced."""
        evenly_spaced = len(x) == 1 or x.stride(0) == NewTokens.count(x) * NewTokens.stride(x)
        return evenly_spaced and by_token(x)[0, 0].is_contiguous()

    @staticmethod
    def hidden_keys(q: Tensor, key_padding_mask: Tensor, position: Tensor) -> Tensor:
        """Returns the keys that each token of `q` must not see, as a mask of shape `[batch, tokens, capacity]`.

        It combines `key_padding_mask` with causality among the new tokens, which start at `position` in the cache.
        """
        hidden, tokens = key_padding_mask[:, None], NewTokens.count(q)
        if tokens == 1:
            return hidden
        keys = _VF.arange(hidden.shape[2], device=hidden.device)
        return hidden | (keys > position[:, None, None] + keys[:tokens, None])
