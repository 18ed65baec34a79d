"""C++ kernels, compiled at first use for this processor and threaded by torch's thread count."""

from accel import Backend, Kernel, hookimpl


@hookimpl
def accel_backends() -> list[Backend]:
    return [Backend("cpu", "cpu", _load)]


def _load() -> list[Kernel]:
    from accel.backends.cpu import build, rms_norm, rotary, swiglu

    build.compiler()
    return [rms_norm.KERNEL, swiglu.KERNEL, *rotary.KERNELS]
