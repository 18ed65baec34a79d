import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed

from accel._dispatch._conditions import is_plain
from accel._support._runtime import send
from accel.parallel._groups import rank_in

BUCKET_BYTES = 256 << 20  # nothing overlaps with the collectives, so only their extra memory limits the size


@torch.no_grad()
def all_reduce_gradients(
    parameters: Tensor | Iterable[Tensor], group: "distributed.ProcessGroup | None" = None
) -> None:
    """Averages `.grad` over the ranks in place, for parameters that neither FSDP nor DDP manages.

    Call it after the backward and before the optimiser step. A rank that has no gradient for a parameter contributes
    zero and receives the average. If no rank has one, `.grad` stays None.

    Args:
        parameters: The same parameters, in the same order, on every rank. Frozen parameters are skipped.
        group: The process group, by default all ranks. Every rank of the group must make the call.

    Raises:
        TypeError: If `parameters` is a set or a module, or holds a sharded parameter, a parameter with a sparse
            gradient, or something other than a tensor.
        ValueError: If `parameters` is empty, or this rank is not in the group.
        RuntimeError: If `torch.distributed` is not initialised.
    """
    trained = _trained(parameters)
    rank_in(group, "all_reduce_gradients")
    for bucket in _buckets(trained):
        _average(bucket, group)


def _trained(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, set | frozenset):
        raise TypeError("all_reduce_gradients needs the same order on each rank, which a set does not have")
    if isinstance(parameters, torch.nn.Module):
        raise TypeError("all_reduce_gradients takes parameters: pass module.parameters()")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ValueError("all_reduce_gradients was given no parameters. An iterator is empty after its first use")
    for each in given:
        if not isinstance(each, Tensor):
            raise TypeError(f"all_reduce_gradients takes parameters, but was given a {type(each).__name__}")
        if each.requires_grad and not is_plain(each):
            raise TypeError(
                f"all_reduce_gradients takes unsharded parameters, but was given a {type(each).__name__}. "
                "FSDP already reduces the gradients of the parameters that it shards"
            )
        if each.grad is not None and each.grad.is_sparse:
            raise TypeError("all_reduce_gradients does not take sparse gradients")
    return [each for each in dict.fromkeys(given) if each.requires_grad]


def _grad_dtype(parameter: Tensor) -> torch.dtype:
    """A `grad_dtype` of None allows any, and the ranks have to agree on one."""
    return getattr(parameter, "grad_dtype", parameter.dtype) or torch.promote_types(parameter.dtype, torch.float32)


def _buckets(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Each of one device and dtype. They follow from the parameters alone, so ranks agree whatever their batches."""
    buckets: list[list[Tensor]] = []
    latest: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        dtype = _grad_dtype(parameter)
        size = parameter.numel() * dtype.itemsize
        bucket, filled = latest.get((parameter.device, dtype), ([], 0))
        if not bucket or filled + size > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        latest[parameter.device, dtype] = bucket, filled + size
    return buckets


def _average(bucket: Sequence[Tensor], group: "distributed.ProcessGroup | None") -> None:
    sizes = [parameter.numel() for parameter in bucket]
    flat = bucket[0].new_zeros(sum(sizes) + len(bucket), dtype=_grad_dtype(bucket[0]))
    # After the gradients comes a mark for each, which stays zero only if no rank has that one.
    *slots, marks = flat.split([*sizes, len(bucket)])
    slots = [slot.view(parameter.shape) for slot, parameter in zip(slots, bucket, strict=True)]
    has_grad = [parameter.grad is not None for parameter in bucket]
    marks.copy_(send(torch.tensor(has_grad, device="cpu"), flat.device))
    grads = [parameter.grad for parameter in bucket if parameter.grad is not None]
    own_slots = list(itertools.compress(slots, has_grad))

    _copy_each(own_slots, grads)
    flat.div_(distributed.get_world_size(group))  # first, as in DDP, or a sum in fp16 could overflow
    distributed.all_reduce(flat, group=group)
    _copy_each(grads, own_slots)

    if not all(has_grad):  # only such a rank waits for the device
        for parameter, slot, mark in zip(bucket, slots, marks.tolist(), strict=True):
            if mark and parameter.grad is None:
                parameter.grad = torch.empty_like(parameter, dtype=flat.dtype).copy_(slot)


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
