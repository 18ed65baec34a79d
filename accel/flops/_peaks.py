import re

import torch

from accel.flops._count import Flops

# Dense bf16 and fp16 TFLOP/s of one device as torch sees it. Names must match whole: an H100 PCIe, an
# H200 NVL or a MIG slice is not the device whose name it contains.
_PEAKS = {
    # verl 0.9.1, verl/utils/flops_counter.py
    r"NVIDIA A[18]00[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": 312.0,
    r"NVIDIA H100 80GB HBM3|NVIDIA H800|NVIDIA H200": 989.0,
    r"NVIDIA H20(-3e)?": 148.0,
    r"NVIDIA B200": 2250.0,
    r"NVIDIA GB200": 2500.0,
    r"NVIDIA L40S": 362.0,
    r"NVIDIA L20": 119.5,
    # pytorch/torchtitan, torchtitan/tools/utils.py
    r"NVIDIA H100 PCIe": 756.0,
    r"NVIDIA H100 NVL": 835.0,
    # ai-dynamo/aiconfigurator, src/aiconfigurator/systems/l4.yaml
    r"NVIDIA L4": 121.0,
    # Huawei's TorchTitan adapter, _ASCEND_BF16_PEAK_FLOPS: the matrix units alone, not the marketed totals
    r"Ascend910B1": 373.88,
    r"Ascend910B2|Ascend910_93[69]2": 353.89,
    r"Ascend910B3": 294.91,
    r"Ascend910B4": 245.76,
    r"Ascend950(PR|DT)_9582": 432.0,
    r"Ascend950DT_9591": 486.0,
}


def peak_tflops(device: torch.device | str) -> float:
    """Looks up the peak throughput of a GPU or NPU for dense bf16 matrix products.

    Args:
        device: A device such as `"cuda:0"`, or a product name as PyTorch reports it, such as `"NVIDIA H200"`.

    Returns:
        The peak in TFLOP/s. For an Ascend NPU, it covers only the matrix units.

    Raises:
        ValueError: If the device is not in accel's table, which has no CPUs.
    """
    name = str(device).strip()
    if re.fullmatch(r"(cuda|npu)(:\d+)?", name):
        name = torch.get_device_module(name.partition(":")[0]).get_device_name(torch.device(name))
    for pattern, peak in _PEAKS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return peak
    raise ValueError(
        f"the peak of {name} is not known. Take its dense bf16 TFLOP/s from the data sheet and pass peak_tflops="
    )


def mfu(flops: Flops | float, seconds: float, *, peak_tflops: float, devices: int = 1) -> float:
    """Computes model FLOPs utilisation (MFU), the fraction of the peak throughput that a run achieved.

    Args:
        flops: The work of all devices together, as a result of `count` or a number of FLOPs.
        seconds: The time that this work took.
        peak_tflops: The peak of one device, in TFLOP/s.
        devices: The number of devices that shared the work.

    Returns:
        The fraction, where 1 means that the devices ran at their peak.

    Raises:
        ValueError: If `seconds`, `peak_tflops` or `devices` is not positive.
    """
    for name, value in {"seconds": seconds, "peak_tflops": peak_tflops, "devices": devices}.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")
    return (flops.total if isinstance(flops, Flops) else flops) / (seconds * peak_tflops * 1e12 * devices)
