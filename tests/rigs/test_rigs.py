"""A rig that accepted anything would prove nothing."""

import pytest
import torch


@pytest.fixture
def kernels():
    from rigs import triton_samples

    return triton_samples


@pytest.mark.rig("triton")
def test_bf16_rounds_and_multiplies_as_torch_does(kernels):
    x, out = (
        torch.randn(256, generator=torch.Generator().manual_seed(0)),
        torch.empty(256, dtype=torch.bfloat16),
    )
    kernels.square_in_bf16[(1,)](x, out, 256)
    assert torch.equal(out, x.bfloat16() * x.bfloat16())


@pytest.mark.rig("triton")
@pytest.mark.parametrize(
    ("source", "room", "programs", "complaint"),
    [(7, 8, 1, "load out of bounds"), (8, 7, 1, "store out of bounds"), (8, 8, 2, "stored to twice")],
)
def test_bad_addresses_are_caught(kernels, source, room, programs, complaint):
    with pytest.raises(Exception, match=complaint):
        kernels.copy_eight[(programs,)](torch.ones(source), torch.ones(room), 8)


@pytest.mark.rig("triton")
def test_masked_lanes_are_poisoned(kernels):
    out = torch.zeros(8)
    kernels.copy_eight[(1,)](torch.ones(8), out, 5)
    assert out.isnan().tolist() == [False] * 5 + [True] * 3


def test_the_compiler_rig_sees_narrow_accesses():
    pytest.importorskip("triton")
    from rigs import triton_compiler, triton_samples

    with triton_compiler.compiling_for(90) as compiled:
        triton_samples.copy_eight[(1,)](torch.ones(8).half(), torch.ones(8).half(), 7)
    assert triton_compiler.inspect(*compiled).load_bits == {16}
