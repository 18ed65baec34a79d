"""Where each token of a batch lies in its compact form: one row, with each distinct token once.

A sample is a row of the batch, or a part of a packed row. It keeps the tokens that follow its shared prefix, and they
stay together. Everything but attention works token by token, so only attention needs to know more.

Of the padding, only the leads are computed. A lead is the position before a left-padded row, from which a loss predicts
the row's first token. It attends to nothing, so it costs one token. The leads come last. Where ranks split the compact
row, more of them fill it up to a multiple of their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._internal import send
from accel.ops._prefix_attention import prefix_attention
from accel.ops._varlen_attention import varlen_attention
from accel.patches.transformers.compact.rows import after_the_backward, gather
from accel.plugin import sample_by_sample

# Sharing gathers the keys and values of every row in each layer, which a few common tokens do not repay.
LEAST_SHARED = 0.03
_LEADS_IN_A_SEQUENCE = 128  # an NPU takes a limited number of sequences, and the cost of each is its length squared


def leads_of(real: Tensor) -> Tensor:
    """True at the position before each row's first real token."""
    is_first = real & (real.cumsum(1, dtype=torch.int32) == 1)
    return torch.cat([is_first[:, 1:], torch.zeros_like(is_first[:, :1])], 1)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    """Of the batch."""
    lengths: list[int]
    """Of its samples, without padding."""
    q_lengths: list[int]
    """For each sample that keeps any tokens, and then for each sequence of leads: how many."""
    k_lengths: list[int]
    """And how many it has with its prefix."""
    kept: Tensor
    """For each compact token, its place in the flattened batch."""
    kept_visual: Tensor
    """For each compact token of an image or video, its number among those of the batch."""
    nodes: Tensor
    """For each place in the flattened batch, its compact token. Padding has the one after the last."""
    shown: Tensor
    """Likewise, but padding has a token of its own row."""
    skipped: Tensor
    """The places in the flattened batch that are not computed."""
    paths: Tensor
    """The compact tokens of each sample in `k_lengths`, end to end."""
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    leads: int
    real: Tensor
    """On the host, and false at padding."""
    parents: list[int]
    shared: list[int]
    """For each sample: how many of its first tokens are its parent's."""
    savings: dict[str, int]
    """The tokens left out, as `status().compact` counts them."""

    @classmethod
    def of(
        cls,
        real: Tensor,
        visual: Tensor,
        parents: list[int],
        shared: list[int],
        device: torch.device,
        with_leads: bool = False,
        packed: Sequence[int] = (),
        multiple: int = 1,
    ) -> "Layout":
        """From what `find_prefixes` took and gave. `real` and `visual` are on the host."""
        lengths = list(packed) or real.sum(1).tolist()
        if sum(shared) < LEAST_SHARED * sum(lengths):
            shared = [0] * len(shared)
        own = [length - prefix for length, prefix in zip(lengths, shared, strict=True)]
        paths: list[Tensor] = []
        for parent, prefix, count, end in zip(parents, shared, own, accumulate(own), strict=True):
            new = torch.arange(end - count, end, device="cpu")
            paths.append(torch.cat([paths[parent][:prefix], new]) if prefix else new)

        owners, ranks = _owners_and_ranks(lengths)
        is_own = real.masked_scatter(real, ranks >= torch.tensor(shared, device="cpu")[owners])
        is_lead = (leads_of(real) if with_leads else torch.zeros_like(real)).flatten()
        kept = torch.cat([is_own.flatten().nonzero(), is_lead.nonzero()]).squeeze(1)
        kept = pad(kept, (0, -len(kept) % multiple))
        kept_visual = (visual.flatten().cumsum(0) - 1)[kept][visual.flatten()[kept]]
        leads = torch.arange(sum(own), len(kept), device="cpu")
        nodes = torch.full((real.numel(),), len(kept), device="cpu").masked_scatter_(real.flatten(), torch.cat(paths))
        computed = real.flatten() | is_lead
        shown = _filled(nodes.masked_scatter(is_lead, leads).view_as(real), computed.view_as(real))
        skipped = (~computed).nonzero().squeeze(1)

        of_leads = [part for part in leads.split(_LEADS_IN_A_SEQUENCE) if len(part)]
        paths = [path for path, count in zip(paths, own, strict=True) if count] + of_leads
        q_lengths, k_lengths = [*filter(None, own), *map(len, of_leads)], list(map(len, paths))
        totals = [torch.tensor([0, *accumulate(each)], device="cpu") for each in (q_lengths, k_lengths)]

        indices = [kept, kept_visual, nodes, shown.flatten(), skipped, torch.cat(paths), *totals]
        sent = send(torch.cat(indices).int(), device).split(list(map(len, indices)))
        savings = {"padding_tokens": len(skipped), "shared_tokens": sum(shared)}
        shape = len(real), real.shape[1]
        return cls(shape, lengths, q_lengths, k_lengths, *sent, len(leads), real, parents, shared, savings)  # type: ignore[call-arg]

    def by_sample(self) -> "Layout":
        """The same compact row, for `spread` and `compact` on a batch with each packed sample in a row of its own."""
        if len(self.lengths) == self.shape[0]:
            return self
        count, longest = len(self.lengths), max(self.lengths)
        owners, ranks = _owners_and_ranks(self.lengths)
        places = owners * longest + ranks
        sources = torch.full((count * longest,), len(places), device="cpu")
        sources[places] = torch.arange(len(places), device="cpu")
        places, sources = (send(each.int(), self.kept.device) for each in (places, sources))
        nodes = pad(self.nodes, (0, 1), value=len(self.kept))
        return replace(self, shape=(count, longest), kept=places[self.kept], nodes=nodes[sources])

    def compact(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """From the batch's two axes, of which `axis` is the first, to one row of compact tokens."""
        return tensor.flatten(axis, axis + 1).index_select(axis, self.kept.to(tensor.device)).unsqueeze(axis)

    def spread(self, tokens: Tensor) -> Tensor:
        """From [compact tokens, ...] to [rows, length, ...], with zeros at padding."""
        with_zeros = pad(tokens, (0, 0) * (tokens.dim() - 1) + (0, 1))
        return gather(with_zeros, self.nodes).unflatten(0, self.shape)  # type: ignore[no-any-return]

    def show(self, tokens: Tensor) -> Tensor:
        """The same for the caller, who may divide by what it finds at padding, but must not learn from that."""
        rows = gather(tokens, self.shown)
        if rows.requires_grad and len(self.skipped):
            rows = _Checked.apply(rows, self.skipped)
        return rows.unflatten(0, self.shape)  # type: ignore[no-any-return]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Of [compact tokens, heads, head_dim]. A shared token is a query once, and a key for each row that has it."""
        totals_q, totals_k = self.cu_seqlens_q.to(q.device), self.cu_seqlens_k.to(q.device)
        if self.leads:  # which attend only to each other, and so get zeros
            v = pad(v[: -self.leads], (0, 0, 0, 0, 0, self.leads))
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
        mask[count - self.leads :] = False
        return mask.tril()


def _owners_and_ranks(lengths: list[int]) -> tuple[Tensor, Tensor]:
    """On the host, for each token of samples that lie end to end: its sample, and its number within that."""
    counts = torch.tensor(lengths, device="cpu")
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device="cpu") - (counts.cumsum(0) - counts)[owners]


def _filled(tokens: Tensor, computed: Tensor) -> Tensor:
    """A place that is not computed gets the row's latest token before it, or else the row's first."""
    places = torch.arange(tokens.shape[1], device="cpu")
    nearest = torch.where(computed, places, computed.int().argmax(1, keepdim=True)).cummax(1).values
    return tokens.gather(1, nearest) * computed.any(1, keepdim=True)


class _Checked(torch.autograd.Function):
    """Its backward raises if the rows that are `skipped` have a gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, skipped: Tensor) -> Tensor:
        ctx.skipped = skipped.to(rows.device)
        ctx.set_materialize_grads(False)
        return rows.detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return (None, None) if grad is None else _check_later(ctx, grad)


@sample_by_sample
def _check_later(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    # An overflow turns a masked gradient into NaN. That is left to reach the weights, as it does in stock.
    has_gradient = grad.detach().index_select(0, ctx.skipped).nan_to_num(0, 0, 0).any()

    def check() -> None:
        if has_gradient:
            raise RuntimeError(
                "accel: the loss reads an output at a padded position, which compact=True does not compute, so the "
                "gradients of this backward pass are wrong. Mask each label that is predicted from padding, or leave "
                "out compact=True"
            )

    after_the_backward(check)  # so that the host waits for the device only once all is launched
    return grad, None
