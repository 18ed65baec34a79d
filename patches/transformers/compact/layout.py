"""Where each token of a batch lies in its compact form: one row, with each distinct token once.

A row of the batch keeps the tokens that follow its shared prefix, and they stay together. Everything but attention
works token by token, so only attention needs to know more.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import send
from accel.ops._prefix_attention import prefix_attention
from accel.ops._varlen_attention import varlen_attention
from accel.patches.transformers.compact.rows import gather

# Sharing gathers the keys and values of every row in each layer, which a few common tokens do not repay.
LEAST_SHARED = 0.03


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    """Of the batch."""
    q_lengths: list[int]
    """For each row that keeps any tokens: how many."""
    k_lengths: list[int]
    """And how many it has with its prefix."""
    kept: Tensor
    """For each compact token, its place in the flattened batch."""
    kept_visual: Tensor
    """For each compact token of an image or video, its number among those of the batch."""
    nodes: Tensor
    """For each place in the flattened batch, its compact token. Padding has the one after the last."""
    paths: Tensor
    """The compact tokens of each row in `k_lengths`, end to end."""
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    savings: dict[str, int]
    """The tokens left out, as `status().compact` counts them."""

    @classmethod
    def of(cls, real: Tensor, visual: Tensor, parents: list[int], shared: list[int], device: torch.device) -> "Layout":
        """From what `find_prefixes` gave. `real` and `visual` are on the host."""
        lengths = real.sum(1).tolist()
        if sum(shared) < LEAST_SHARED * sum(lengths):
            shared = [0] * len(shared)
        own = [length - prefix for length, prefix in zip(lengths, shared, strict=True)]
        paths: list[Tensor] = []
        for parent, prefix, count, end in zip(parents, shared, own, accumulate(own), strict=True):
            new = torch.arange(end - count, end, device="cpu")
            paths.append(torch.cat([paths[parent][:prefix], new]) if prefix else new)

        nodes = torch.full((real.numel(),), sum(own), device="cpu").masked_scatter_(real.flatten(), torch.cat(paths))
        kept = (real & (real.cumsum(1) > torch.tensor(shared, device="cpu")[:, None])).flatten().nonzero().squeeze(1)
        kept_visual = (visual.flatten().cumsum(0) - 1)[kept][visual.flatten()[kept]]
        paths = [path for path, count in zip(paths, own, strict=True) if count]
        q_lengths, k_lengths = list(filter(None, own)), list(map(len, paths))
        totals = [torch.tensor([0, *accumulate(each)], device="cpu") for each in (q_lengths, k_lengths)]

        indices = [kept, kept_visual, nodes, torch.cat(paths), *totals]
        sent = send(torch.cat(indices).int(), device).split(list(map(len, indices)))
        savings = {"padding_tokens": real.numel() - sum(lengths), "shared_tokens": sum(shared)}
        return cls((len(real), real.shape[1]), q_lengths, k_lengths, *sent, savings=savings)  # type: ignore[misc]

    def compact(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """From the batch's two axes, of which `axis` is the first, to one row of compact tokens."""
        return tensor.flatten(axis, axis + 1).index_select(axis, self.kept.to(tensor.device)).unsqueeze(axis)

    def spread(self, tokens: Tensor) -> Tensor:
        """From [compact tokens, ...] to [rows, length, ...], with zeros at padding."""
        with_zeros = pad(tokens, (0, 0) * (tokens.dim() - 1) + (0, 1))
        return gather(with_zeros, self.nodes).unflatten(0, self.shape)  # type: ignore[no-any-return]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Of [compact tokens, heads, head_dim]. A shared token is a query once, and a key for each row that has it."""
        totals_q, totals_k = self.cu_seqlens_q.to(q.device), self.cu_seqlens_k.to(q.device)
        if self.q_lengths == self.k_lengths:
            return varlen_attention(q, k, v, totals_q, self.q_lengths, scale, True)
        k, v = gather(k, self.paths), gather(v, self.paths)
        return prefix_attention(q, k, v, totals_q, totals_k, self.q_lengths, self.k_lengths, scale)

    def dense_mask(self) -> Tensor:
        """[compact tokens, compact tokens], and true where the first sees the second."""
        count = len(self.kept)
        mask = self.kept.new_zeros(count, count, dtype=torch.bool)
        for queries, path in zip(mask.split(self.q_lengths), self.paths.long().split(self.k_lengths), strict=True):
            queries.index_fill_(1, path, True)
        return mask.tril()
