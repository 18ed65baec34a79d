from torch import Tensor, get_num_threads

from accel._dispatch._plan import Launch
from accel.backends.cpu import build
from accel.ops._cross_entropy.layout import kernel


def _plan(logits: Tensor, entropy: bool, backward: bool) -> Launch:
    run, pack = build.function("cross_entropy", "cross_entropy", "4Pd5q", X=logits.dtype)
    sizes = *logits.shape, logits.stride(0), entropy
    return lambda *args: run(pack(*map(build.address, args[:4]), args[4], *sizes, get_num_threads()))


KERNEL = kernel(_plan)
