"""The host's time for one decoding call with the launch itself removed: python tests/rigs/host_cost.py"""

import statistics
import time
import timeit
from functools import partial

import torch
from liger_kernel.transformers import functional as liger
from triton.runtime import driver
from triton_compiler import AbsentGPU

from accel import Backend, ops
from accel._dispatch._verify import Candidate
from accel._registry._discovery import registry
from accel.backends import cuda
from accel.backends.cuda import norm, swiglu
from accel.ops import _rows as rows
from accel.ops._norm import add_rms_norm

CALLS, ROUNDS = 500, 41


def main():
    gpu = AbsentGPU(90)
    gpu.launcher_cls = lambda source, metadata: lambda *args: None
    gpu.utils.load_binary, gpu.utils.unload_module = lambda *_: (1, 1, 0, 0, 1024), id
    driver.set_active(gpu)
    registry().backends = [Backend("cuda", "cpu", cuda.kernels)]
    Candidate._check_once = lambda *_: None  # nothing is computed
    rows._empty_strided_cpu = None  # a GPU has no such shortcut
    torch.set_grad_enabled(False)

    x, gate = (torch.ones(1, 1, width, dtype=torch.bfloat16) for width in (4096, 12288))
    weight, tile, new = x[0, 0], norm._tile(4096), torch.empty_like

    def own_norm(residual):
        outputs = new(x), None if residual is None else new(x)
        flags = {"ROUND_SUM": True, "ZERO_CENTRED": False}
        norm.norm_forward[(1,)](x, residual, weight, None, None, *outputs, 1e-6, 1, 4096, 4096, 0, **flags, **tile)

    def own_swiglu():
        swiglu.swiglu_forward_kernel[(12,)](
            gate, gate, new(gate), 1, 12288, 12288, 12288, ROWS=1, COLUMNS=1024, num_warps=4
        )

    races = {  # accel, its kernel launched by Triton with every size worked out beforehand, and Liger
        "rms_norm": [
            partial(ops.rms_norm, x, weight, 1e-6),
            partial(own_norm, None),
            partial(liger.liger_rms_norm, x, weight, 1e-6),
        ],
        "add_rms_norm": [
            partial(add_rms_norm, x, x, weight, 1e-6, True),
            partial(own_norm, x),
            partial(liger.liger_fused_add_rms_norm, x, x, weight, 1e-6),
        ],
        "swiglu": [partial(ops.swiglu, gate, gate), own_swiglu, partial(liger.liger_swiglu, gate, gate)],
    }
    for name, calls in races.items():
        rounds = [[timeit.timeit(call, timer=time.thread_time, number=CALLS) for call in calls] for _ in range(ROUNDS)]
        triton, theirs = (statistics.median(times[0] / times[baseline] for times in rounds) for baseline in (1, 2))
        ours = statistics.median(times[0] for times in rounds) / CALLS
        print(f"{name}: {ours * 1e6:.1f} us, which is {triton:.2f} of Triton's and {theirs:.2f} of Liger's")


if __name__ == "__main__":
    main()
