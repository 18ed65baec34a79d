import contextlib
import functools

import pytest

import accel
from rigs import graphs


@pytest.fixture
def patch_with_graphs(request):
    """`patch_all`, with graphs on the test's `target`: the real ones on a GPU or NPU, and else the rig's."""
    target = request.getfixturevalue("target") if "target" in request.fixturenames else None
    device_type = target.device.partition(":")[0] if target else "cpu"
    is_real = device_type != "cpu"
    # The CPU's kernels are launched in a way that the rig cannot record.
    skip = ["cpu"] if not target or target.backend == "cpu" else []
    with contextlib.nullcontext() if is_real else graphs.installed(device_type):
        yield functools.partial(accel.patch_all, skip=skip, strict=True)
