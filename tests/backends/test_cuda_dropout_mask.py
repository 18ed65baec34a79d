"""The Philox kernel, against a model of PyTorch's dropout on CUDA."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from accel._dispatch import _select
from accel.ops._dropout_mask import dropout_mask
from helpers import fallback_reasons
from rigs import cuda_dropout
from rigs.cuda_dropout import Generator

in_the_interpreter = pytest.mark.rig("triton")


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_the_model_gives_random123s_known_answers(counter, key, answer):
    counter, key, answer = ([int(word, 16) for word in words.split()] for words in (counter, key, answer))
    assert cuda_dropout.philox(counter, key).tolist() == answer


@pytest.fixture
def gpu(monkeypatch):
    """A generator from which stock's dropout and the kernel both draw, and whose state the check sees."""
    generator = Generator(blocks=3, seed=2**63 + 2**40 + 7)
    cuda_dropout.install(monkeypatch, generator)
    monkeypatch.setattr(functional, "dropout", lambda x, p: x * generator.dropout_mask(x.numel(), p).view(x.shape))
    monkeypatch.setattr(torch, "get_rng_state", lambda: torch.tensor(generator.offset))
    monkeypatch.setattr(torch, "set_rng_state", lambda state: generator.set_offset(int(state)))
    monkeypatch.setattr(_select, "candidates", {})
    return generator


def philox_kernel():
    return _select.candidates["dropout_mask", torch.device("cpu"), "cuda"][0]


@in_the_interpreter
@pytest.mark.parametrize(
    ("count", "seed", "offset"),
    [
        (4, 1, 4),
        (260, 0, 0),  # a grid of two blocks
        (3072, 42, 8),  # one full round
        (3076, 2**31, 12),
        (11000, 2**64 - 1, 2**34 - 8),  # the counter's low word overflows on the way
    ],
)
def test_masks_and_offsets_are_pytorchs(gpu, count, seed, offset):
    from accel.backends.cuda.dropout_mask import dropout_mask_by_philox

    gpu.seed, gpu.offset = seed, offset
    stock = dataclasses.replace(gpu)
    x = torch.empty(2, count // 2, dtype=torch.bfloat16)
    for p in (0.05, 0.5):
        run = dropout_mask_by_philox.bind((x, p, True))
        for _ in range(2):
            assert torch.equal(run(x, p, True).flatten(), stock.dropout_mask(count, p))
            assert gpu == stock


@in_the_interpreter
def test_the_first_use_check_leaves_no_trace(gpu):
    stock = dataclasses.replace(gpu)
    for rows in (3, 100):
        assert torch.equal(dropout_mask(torch.empty(rows, 64), 0.1, True).flatten(), stock.dropout_mask(rows * 64, 0.1))
    assert gpu == stock
    assert (philox_kernel().calls, len(philox_kernel().passed)) == (2, 2)


@in_the_interpreter
def test_another_grid_is_caught_at_the_first_size_that_it_would_change(gpu, monkeypatch):
    gpu.blocks = 4
    cuda_dropout.install(monkeypatch, gpu)
    gpu.blocks = 5  # the kernel goes on with 4, whose one round is 64 rows
    dropout_mask(torch.empty(64, 64), 0.1, True)
    assert (philox_kernel().calls, philox_kernel().failure) == (1, None)
    stock = dataclasses.replace(gpu)
    assert torch.equal(dropout_mask(torch.empty(65, 64), 0.1, True).flatten(), stock.dropout_mask(65 * 64, 0.1))
    assert "not what stock draws" in philox_kernel().failure


@in_the_interpreter
@pytest.mark.parametrize("case", ["an odd count", "16 bits", "capture"])
def test_pytorch_draws_what_the_kernel_cannot(monkeypatch, case):
    """Here that is from the CPU's generator."""
    from accel.backends.cuda import dropout_mask as module

    generator = Generator(blocks=3)
    cuda_dropout.install(monkeypatch, generator)
    x, in_float32 = torch.ones(7, 34 if case == "an odd count" else 32, dtype=torch.bfloat16), case != "16 bits"
    monkeypatch.setattr(module, "is_capturing", lambda device: case == "capture")
    run = module.dropout_mask_by_philox.bind((x, 0.3, True)) if case == "capture" else dropout_mask
    torch.manual_seed(0)
    stock = functional.dropout(x.float() if in_float32 else x, 0.3) != 0
    torch.manual_seed(0)
    assert torch.equal(run(x, 0.3, in_float32), stock)
    assert generator.offset == 0
    assert not fallback_reasons()
