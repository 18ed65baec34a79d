"""What the GPU is, for the tests of its attention."""

import pytest
import torch
from cuda_attention import BF16, CUDNN, EFFICIENT, FLASH, MATH
from torch.nn.attention import sdpa_kernel


@pytest.fixture
def generation():
    return torch.cuda.get_device_capability()[0]


@pytest.fixture
def ampere(generation):
    if generation < 8:
        pytest.skip("FlashAttention needs Ampere or later")


@pytest.fixture
def cudnn(ampere):
    """SDPA prefers it, as by default on Hopper and Blackwell."""
    q = torch.empty(1, 2, 64, 64, dtype=BF16, device="cuda")
    torch._fused_sdp_choice(q, q, q)  # the first choice sets the default order
    with sdpa_kernel([CUDNN, FLASH, EFFICIENT, MATH], set_priority=True):
        yield
