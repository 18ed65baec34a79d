from torch import distributed


def rank_in(group: "distributed.ProcessGroup | None", caller: str) -> int:
    """Raises for a rank outside the group, where PyTorch's collectives would only warn, and do nothing."""
    if not (distributed.is_available() and distributed.is_initialized()):
        raise RuntimeError(f"{caller} needs a process group: call torch.distributed.init_process_group first")
    if (rank := distributed.get_rank(group)) < 0:
        raise ValueError(f"rank {distributed.get_rank()} is not in the group that it gave to {caller}")
    return rank
