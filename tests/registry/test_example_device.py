"""The example plugin's device by itself. It cannot be unregistered, so each test has a process of its own."""

import textwrap

import pytest
import torch

from helpers import run_python

pytestmark = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no devices written in Python")


def run_with_device(code):
    run_python("import plugin.example_device as example, pytest, torch\n" + textwrap.dedent(code))


def test_it_computes_as_the_cpu_does():
    run_with_device("""
        def compute(device):
            torch.manual_seed(0)
            x = torch.randn(4, 6, device=device)
            x[1:3].mul_(2)
            return (x @ x.T).softmax(-1)[x[:, 0] > 0], torch.arange(5, device=device) % 2

        results = compute("example")
        assert {(type(each), each.device.type) for each in results} == {(torch.Tensor, "example")}
        torch.testing.assert_close(results, compute("cpu"), check_device=False, rtol=0, atol=0)
    """)


def test_a_graph_replays_launches_and_no_python():
    run_with_device("""
        x = torch.ones(3, device="example")
        outputs = []

        def run():
            assert torch.example.is_current_stream_capturing()
            outputs.append(x.add_(1) * torch.arange(3, device="example"))

        replay = example.capture(run, x.device)
        assert x.tolist() == [1, 1, 1]
        replay()
        assert outputs[0].tolist() == [0, 2, 4]
        x.fill_(9)
        replay()
        assert [output.tolist() for output in outputs] == [[0, 10, 20]]

        for reads_values in (x.cpu, x.nonzero, x[0].item):
            with pytest.raises(RuntimeError):
                example.capture(reads_values, x.device)
        assert not torch.example.is_current_stream_capturing()
    """)
