"""A capture that fails or is interrupted ends in eager steps, and no graph outlives its call."""

import gc
import weakref

import family_models
import pytest
import torch

from accel import _graph
from accel._support._log import Unavailable
from accel.patches.transformers.generate.step import Step
from generation import (
    REPLAYED,
    TOKENS,
    at_token,
    generate,
    text_batch,
)
from helpers import fallbacks

pytestmark = pytest.mark.rig("cuda")


@pytest.fixture
def model():
    return family_models.build("qwen3_vl").cuda()


def test_a_number_drawn_on_the_host_ends_a_capture():
    """Some adapters drop out whole modules so."""
    with _graph._StayOnDevice(torch.device("cuda")):
        assert torch.ones(1).item() == 1
        with pytest.raises(Unavailable, match=r"rand\.default involves the host"):
            torch.rand(1)


def read_from_the_host(step):
    step.starts += step.cache.position.tolist()[0] * 0


def wait_for_a_count(step):
    step.starts += len(step.cache.key_padding_mask.nonzero()) * 0


def bake_in_the_length(step):
    step.cache.position.fill_(step.cache.length)


def move_a_buffer(step):
    cache, attend = step.cache, step.attend
    if not torch.cuda.is_current_stream_capturing():
        if hasattr(cache, "scale"):
            cache.abandoned = cache.scale.fill_(3)  # as the memory's next owner might
        cache.scale = torch.ones(1, device="cuda")
    step.attend = lambda *args, **kwargs: (attend(*args, **kwargs)[0] * cache.scale, None)


def wait_for_the_device(step):
    """No operator shows it, so it is the driver that breaks off the capture."""
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("fault", "fallback"),
    [
        (read_from_the_host, ("unsupported", "aten._to_copy.default")),
        (wait_for_a_count, ("unsupported", "aten.nonzero.default")),
        (wait_for_the_device, ("failed", "the capture")),
        (bake_in_the_length, ("failed", "the first replay")),
        (move_a_buffer, ("failed", "the first replay")),
    ],
)
def test_a_planted_fault_ends_in_eager_steps_and_one_warning(like_stock, model, monkeypatch, caplog, fault, fallback):
    def begin(step, *args, begin=Step.__init__):
        begin(step, *args)
        fault(step)

    with monkeypatch.context() as planted:
        planted.setattr(Step, "__init__", begin)
        for _ in range(2):
            totals = like_stock(model, do_sample=True)
            assert (totals.eager_steps, totals.replayed_steps, live_graphs()) == (TOKENS - 1, 0, 0)
    assert fallbacks("decode_graph") == {fallback}
    assert caplog.text.count("continues without a graph") == 1
    assert like_stock(model, do_sample=True).replayed_steps == REPLAYED


def live_graphs():
    """Apart from the one that keeps the pool."""
    return sum(type(each) is torch.cuda.CUDAGraph and each not in _graph._pools.values() for each in gc.get_objects())


def test_nothing_outlives_the_call(patch_with_graphs, model):
    patch_with_graphs()
    during = []
    gc.collect()
    gc.disable()  # a trainer needs the memory now, and not at the next collection
    try:
        generate(model, text_batch("cuda"), **at_token(8, lambda: during.append(live_graphs())))
        assert (during, live_graphs()) == ([1], 0)
    finally:
        gc.enable()


def test_the_model_is_not_kept(patch_with_graphs):
    patch_with_graphs()
    model = family_models.build("qwen3_vl").cuda()
    generate(model, text_batch("cuda"))
    weight = weakref.ref(model.get_decoder().layers[1].mlp.down_proj.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("moment", ["capture_begin", "capture_end"])
@pytest.mark.parametrize("is_after", [False, True])
def test_ctrl_c_leaves_no_capture_open(like_stock, patch_with_graphs, model, monkeypatch, moment, is_after):
    method, pending = getattr(torch.cuda.CUDAGraph, moment), [KeyboardInterrupt]

    def interrupted(graph, **options):
        if is_after or not pending:
            method(graph, **options)
        if pending:
            raise pending.pop()

    patch_with_graphs()
    monkeypatch.setattr(torch.cuda.CUDAGraph, moment, interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(model, text_batch("cuda"))
    with torch.cuda.stream(_graph._side_stream(model.device)):
        assert not torch.cuda.is_current_stream_capturing()
    assert like_stock(model, do_sample=True).replayed_steps == REPLAYED
