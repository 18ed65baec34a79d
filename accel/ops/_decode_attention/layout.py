"""How the references and the kernels read the two forms of q, k and v: with an axis of tokens, and without."""

from torch import _VF, Tensor


def by_token(x: Tensor) -> Tensor:
    """As [rows, tokens, heads, head_dim]."""
    return x if x.dim() == 4 else x.unsqueeze(1)


class NewTokens:
    """The q, k and v of decoding attention."""

    @staticmethod
    def count(x: Tensor) -> int:
        """In each row of `x`."""
        return x.shape[1] if x.dim() == 4 else 1

    @staticmethod
    def stride(x: Tensor) -> int:
        """From one token of `x` to the next."""
        return x.stride(1 if NewTokens.count(x) > 1 else 0)

    @staticmethod
    def are_dense(x: Tensor) -> bool:
        """Whether each token of `x` is contiguous, and those of all rows lie one stride apart."""
        evenly_spaced = len(x) == 1 or x.stride(0) == NewTokens.count(x) * NewTokens.stride(x)
        return evenly_spaced and by_token(x)[0, 0].is_contiguous()

    @staticmethod
    def hidden_keys(q: Tensor, key_padding_mask: Tensor, position: Tensor) -> Tensor:
        """[rows, tokens, capacity]: the `key_padding_mask` for each token of `q`, from `position` on."""
        hidden, tokens = key_padding_mask[:, None], NewTokens.count(q)
        if tokens == 1:
            return hidden
        keys = _VF.arange(hidden.shape[2], device=hidden.device)
        return hidden | (keys > position[:, None, None] + keys[:tokens, None])
