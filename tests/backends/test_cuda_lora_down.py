"""What the ops' samples do not reach: other ranks, and sums that several programs share."""

import pytest
import torch

from accel._dispatch._accuracy import compare, maker
from accel._registry._op import OPS
from helpers import FUNCTIONS, fallbacks, kernel_calls, on_demand

pytestmark = pytest.mark.rig("triton")


def inputs(name, rows, width, rank):
    make = maker("cpu", torch.bfloat16)
    args = make(rows, width), make(rank, width), make(rows, width) > -1
    return args if name == "lora_down" else (*args, make(rows, rank), make(rows, width), True)


@pytest.mark.parametrize(("name", "rows", "width"), [("lora_down", 70, 600), ("lora_down_grad", 300, 130)])
@pytest.mark.parametrize("rank", [1, on_demand(24), 40, on_demand(128)])
def test_a_sum_in_uneven_parts(monkeypatch, name, rows, width, rank):
    from accel.backends.cuda import lora_down

    monkeypatch.setattr("accel.backends.cuda.launch.processors", lambda device: 132)
    args, kernel = inputs(name, rows, width, rank), next(k for k in lora_down.KERNELS if k.op == name)
    run = kernel.forward.bind(args)
    assert len(run.__self__.new_parts()) == 3
    compare(OPS[name], run, args, backward=False)


@pytest.mark.parametrize("name", ["lora_down", "lora_down_grad"])
def test_a_high_rank_is_left_to_pytorch(name):
    with kernel_calls("cuda") as calls:
        compare(OPS[name], FUNCTIONS[name], inputs(name, 8, 64, 129), backward=False)
    assert not calls
    assert not fallbacks()
