from torch import Tensor

from accel.backends.cpu.launch import Launcher
from accel.ops.layouts import DigestOfSpans
from accel.plugin import Kernel


def digest_forward(spans: Tensor, inner: Tensor, outer: Tensor, out: Tensor, pieces: int) -> None:
    sizes = {"block": DigestOfSpans.BLOCK, "piece": DigestOfSpans.PIECE}
    launcher = Launcher("digest", "forward", {}, count=len(out), pieces=pieces, **sizes)
    launcher.launch(spans=spans, inner=inner, outer=outer, out=out)


KERNEL = Kernel("digest", DigestOfSpans(digest_forward))
