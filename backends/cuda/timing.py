"""Time short pieces of work on the user's GPU, as a replayed graph would run them.

Triton's helpers do not fit. `do_bench` counts the host's time between launches once the GPU has caught up with it,
and `do_bench_cudagraph` leaves the inputs in L2, where a model's weights never are.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

_ROUNDS = 5
_HEAD_START = 1_000_000  # cycles, or about half a millisecond
Name = TypeVar("Name")


def gpu_times(contenders: Mapping[Name, Callable[[], object]], device: torch.device) -> dict[Name, float]:
    """The least milliseconds of each, with a cold L2. They must have run before, so that nothing is compiled."""
    events: dict[Name, list[Any]] = {name: [] for name in contenders}
    with torch.cuda.device(device):
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        filler = torch.empty(2 * cache_bytes // 4, dtype=torch.float32, device=device)
        for _ in range(_ROUNDS):
            for name, run in contenders.items():
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(_HEAD_START)  # meanwhile the host queues the rest
                filler.sum()  # a write would leave lines that the contender has to write back
                start.record()
                run()
                end.record()
                events[name].append((start, end))
        end.synchronize()
    return {name: min(start.elapsed_time(end) for start, end in pairs) for name, pairs in events.items()}
