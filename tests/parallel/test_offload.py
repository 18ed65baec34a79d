"""`offload_activations` on the rig of streams, which takes the CPU for a device and notes every race."""

import contextlib
import copy
import gc
import pickle
from unittest import mock

import family_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import accel
import shared_batches
from accel._models import tiny_model
from accel.parallel import _offload, _transfers, offload_activations
from helpers import fallbacks, kernel_calls, on_demand
from offloading import assert_identical, gradients, loss_of, step, tower
from rigs import streams


@contextlib.contextmanager
def offloaded(module, **options):
    """Requires that something goes to the host inside, without a race."""
    with streams.device(**options) as rig, offload_activations(module):
        yield rig
    assert rig.races == []
    assert rig.copied["to host"]


class Calls(nn.Module):
    """A block that is `function` of its input and its layer."""

    def __init__(self, function=lambda x, layer: layer(x).tanh()):
        super().__init__()
        self.function, self.layer = function, nn.Linear(16, 16)

    def forward(self, x):
        return self.function(x, self.layer)


def chain(*functions, blocks=4):
    torch.manual_seed(0)
    return nn.Sequential(*(Calls(*functions) for _ in range(blocks)))


def rows(count=32):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(0))


def chain_step(module, count=32):
    module(rows(count)).sum().backward()
    return gradients(module)


@pytest.mark.parametrize("checkpointing", [None, False, on_demand(True)])
def test_gradients_are_identical(checkpointing):
    module = tower(checkpointing=checkpointing)
    expected = step(module)
    with offloaded(module) as rig:
        for _ in range(2):  # the second reuses the pages
            assert_identical(step(module), expected)
    assert rig.copied["to device"] == rig.copied["to host"]


@pytest.mark.parametrize("model_type", ["qwen3_vl", *map(on_demand, ["qwen3_omni_moe", "qwen2_5_vl", "qwen3_5"])])
@pytest.mark.parametrize("whole", [False, on_demand(True)])
def test_patched_models_fuse_as_much(model_type, whole):
    model, batch = family_models.build(model_type), family_models.batch(model_type)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as expected_calls, torch.autocast("cpu", torch.bfloat16):
        expected = tiny_model.train(model, batch)
    visual = next(module for name, module in model.named_modules() if name.endswith("visual"))
    with offloaded(model if whole else visual), kernel_calls("cpu") as calls, torch.autocast("cpu", torch.bfloat16):
        assert_identical(tiny_model.train(model, batch), expected)
    assert calls == expected_calls != {}


def test_compact_still_shares():
    model, batch = tiny_model.build(), shared_batches.batch_of(shared_batches.GROUP)
    with offloaded(model):
        saved = shared_batches.like_stock(lambda: shared_batches.step(model, batch))
    assert saved.shared_patches == 32
    assert saved.shared_tokens
    assert not fallbacks("compact")


def test_generate_keeps_its_fast_steps():
    model, batch = tiny_model.build().eval(), shared_batches.batch_of(shared_batches.GROUP[:1])
    accel.patch_all(strict=True)

    def generate():
        with kernel_calls("cpu") as calls:
            return model.generate(**batch, max_new_tokens=4, do_sample=False).tolist(), calls

    expected = generate()
    with offload_activations(model.model.visual):
        assert generate() == expected
    assert expected[1]["decode_attention"]


@pytest.mark.on_demand
def test_lora():
    from lora_models import adapted, fused_nodes  # which needs PEFT

    module = adapted(tower(), target_modules=r".*\.(qkv|linear_fc\d)").get_base_model()
    accel.patch_all(strict=True)
    expected, nodes = step(module), fused_nodes(loss_of(module))
    with offloaded(module):
        assert fused_nodes(loss_of(module)) == nodes != {}
        assert_identical(step(module), expected)


def saved_by_one_block(module):
    """Bytes, by PyTorch's own hooks."""
    weights, saved = {parameter.data_ptr() for parameter in module.parameters()}, {}
    noting = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage()), lambda _: None
    )
    block = module.blocks[2]
    with (
        block.register_forward_pre_hook(lambda *_: noting.__enter__()),
        block.register_forward_hook(lambda *_: noting.__exit__()),
    ):
        loss_of(module)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.parametrize(("patched", "retain_graph"), [on_demand(False, False), (True, False), on_demand(False, True)])
def test_the_device_holds_at_most_two_blocks(patched, retain_graph):
    module, pack = tower(depth=6), _offload._Forward._pack
    if patched:
        accel.patch_all(strict=True)
    block, weights = saved_by_one_block(module), {parameter.data_ptr() for parameter in module.parameters()}

    def counted(forward, tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            rig.hold(tensor)
        return pack(forward, tensor)

    with mock.patch.object(_offload._Forward, "_pack", counted), offloaded(module) as rig:
        loss = loss_of(module) + loss_of(module)  # as for images and videos
        assert not rig.held
        assert 1.9 * block < rig.most_held <= 2 * block
        rig.most_held = 0
        loss.backward(retain_graph=retain_graph)
        assert 1.9 * block < rig.most_held <= 2 * block
        assert retain_graph or not rig.held
    assert rig.copied["to host"] > 12 * 0.99 * block


def test_copies_run_beside_the_next_block():
    module, seen = chain(), []

    def note(*_):
        """Whether the compute stream has yet to wait for a copy, and the copies so far."""
        (lane,) = handle._hooks.lanes.values()
        pending = lane._side.clock[lane._side] > rig.default.clock[lane._side]
        seen.append((pending, rig.log.count("to host") // 2, rig.log.count("to device") // 2))

    for block in module:
        block.function = lambda x, layer: noted(layer(x).tanh(), x)

    def noted(output, x):
        note()
        if x.requires_grad:
            output.grad_fn.register_hook(note)
        return output

    with streams.device() as rig, offload_activations(module) as handle:
        chain_step(module)
    assert seen[:4] == [(False, 0, 0), (True, 1, 0), (True, 2, 0), (True, 3, 0)]
    assert seen[4:] == [(True, 4, 2), (True, 4, 3), (True, 4, 4)]


def never_waits(waiter):
    """Plants the fault in the compute stream or in the side stream."""
    wait = streams.Stream.wait_stream

    def plant(rig):
        def faulty(stream, other):
            if (stream is rig.default) != (waiter == "compute"):
                wait(stream, other)

        return mock.patch.object(streams.Stream, "wait_stream", faulty)

    return plant


def copies_each_way_apart(rig):
    """A page is then written again while the last step's fetch may still be reading it."""
    start = _transfers.Lane._start

    def faulty(lane, copies):
        lane._side, lane._compute = streams.Stream(), streams.Stream()
        start(lane, copies)

    return mock.patch.object(_transfers.Lane, "_start", faulty)


@pytest.mark.parametrize(
    ("plant", "race"),
    [
        (never_waits("compute"), "device memory is freed while another stream uses it"),
        (never_waits("compute"), "aten.tanh_backward.default reads device memory that is still in use"),
        (never_waits("side"), "aten.copy_.default reads device memory that is still in use"),
        (never_waits("side"), "aten.copy_.default writes device memory that is still in use"),
        (copies_each_way_apart, "aten.copy_.default writes host memory that is still in use"),
    ],
)
def test_the_rig_catches_a_buffer_that_is_reused_too_early(plant, race):
    module = chain()
    expected = chain_step(module)
    with streams.device() as rig, plant(rig), offload_activations(module):
        for _ in range(2):
            assert_identical(chain_step(module), expected)  # so no comparison of values would have shown it
    assert race in rig.races


def test_the_pool_is_as_large_as_the_largest_step():
    module = chain()
    with offloaded(module, page_bytes=1024) as largest:
        chain_step(module, 100)
    with offloaded(module, page_bytes=1024) as rig:
        for count in [*range(1, 100, 7), 100, *range(99, 0, -9)]:
            chain_step(module, count)
        module(rows(100))  # and with no backward
        chain_step(module, 100)
    assert rig.pages == largest.pages == 4 * 13
    assert not [memory for memory in rig.memory.values() if memory.is_pinned]


_ACTIONS = st.lists(st.tuples(st.sampled_from(["forward", "backward", "retain", "partly", "drop"]), st.integers(0, 40)))


@settings(max_examples=15)
@given(_ACTIONS)
def test_any_order_of_forwards_and_backwards(actions):
    def run(module):
        losses, results = [], []
        for action, number in [("forward", 9), ("forward", 20), *actions, ("forward", 5), ("backward", 0)]:
            if action == "forward" or not losses:
                losses.append(module(rows(number + 1)).sum())
            elif action == "drop":
                del losses[number % len(losses)]
            else:
                loss = losses.pop(number % len(losses)) if action == "backward" else losses[number % len(losses)]
                wanted = list(module[2 * (action == "partly") :].parameters())
                results += torch.autograd.grad(loss, wanted, retain_graph=action != "backward")
        return dict(enumerate(results))

    module = chain()
    expected = run(module)
    with offloaded(module, page_bytes=1024):
        found = run(module)
    assert_identical(found, expected)


def test_a_fetch_that_nothing_uses_is_waited_for():
    module = chain()
    with offloaded(module) as rig:
        torch.autograd.grad(module(rows()).sum(), module[-1].layer.weight)
    gc.collect()
    assert (rig.races, rig.held) == ([], {})


def test_weights_stay():
    outside = nn.Parameter(torch.randn(16, 16))

    def block(x, layer):
        return (layer(x) @ layer.weight.detach() @ outside.T * layer.scale).tanh()

    module = chain(block)
    for each in module:
        each.layer.register_buffer("scale", torch.rand(16))
        each.layer.weight.requires_grad_(each is module[0])
    expected = chain_step(module)
    with offloaded(module) as rig:
        assert_identical(chain_step(module), expected)
    # The input, and in each block the result and what `outside` multiplies.
    assert rig.copied["to host"] == (1 + 2 * 4) * rows().nbytes


class Probe(torch.autograd.Function):
    """Saves `views` of its input, and lists what the backward gets for them."""

    @staticmethod
    def forward(ctx, x, views, found):
        ctx.save_for_backward(*views)
        ctx.found = found
        return x.clone()

    @staticmethod
    def backward(ctx, grad_output):
        ctx.found += ctx.saved_tensors
        return grad_output, None, None


def through_the_host(views, **options):
    found = []
    module = Calls(lambda x, layer: Probe.apply(x, views, found))
    with offloaded(module, **options) as rig:
        module(rows().requires_grad_()).sum().backward()
    return found, rig.copied["to host"]


def test_views_come_back_with_their_strides_and_alignment():
    base = torch.randn(40, 3, 50)
    views = [*base.unbind(1), base.permute(2, 0, 1), base[7:, 1, 3::2], base[5, 0, :1].expand(4, 9), base[39, 2, 49]]
    others = [base.view(torch.int16)[3], base[:7] > 0, base.double()[1:], base.bfloat16()[0, 0, :3], base.cfloat()]
    found, _ = through_the_host(views + others, page_bytes=512)
    for back, view in zip(found, views + others, strict=True):
        assert torch.equal(back, view)
        assert back.data_ptr() != view.data_ptr()
        assert (back.dtype, back.stride()) == (view.dtype, view.stride())
        assert (back.storage_offset() - view.storage_offset()) * view.itemsize % 512 == 0
    assert through_the_host(views)[1] == base.nbytes


def test_a_slice_goes_without_the_rest_of_its_storage():
    assert through_the_host([torch.randn(1000, 128)[500:502]])[1] == 2 * 128 * 4


def test_unusual_tensors_stay():
    unusual = [torch.eye(3).to_sparse(), torch.randn(3).cfloat().conj(), torch.empty(0, 3)]
    with mock.patch.object(streams.Device, "__torch_dispatch__", lambda _, func, __, args, kwargs=None: func(*args)):
        assert not any(map(_offload._is_movable, unusual))
    found, copied = through_the_host([*unusual[1:], torch.ones(1)])
    assert (found[0].data_ptr(), copied) == (unusual[1].data_ptr(), 4)


@pytest.mark.parametrize("victim", ["activation", "activation, in the next block", "weight"])
def test_a_write_to_a_saved_tensor_raises_as_in_stock(victim):
    blocks = {"activation": lambda x, layer: layer(x).tanh().add_(1)}
    blocks["activation, in the next block"] = lambda x, layer: layer(x.add_(1)).tanh()
    module = chain(*filter(None, [blocks.get(victim)]))

    def fails():
        loss = module(rows()).sum()
        if victim == "weight":
            module[2].layer.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    fails()
    with streams.device() as rig, offload_activations(module):
        fails()
    assert bool(rig.races) == ("next block" in victim)  # that write meets the copy, which is why it has to raise


def test_a_backward_that_writes_to_what_it_saved_cannot_run_twice():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x * x

        @staticmethod
        def backward(ctx, grad_output):
            return ctx.saved_tensors[0].mul_(grad_output).clone()

    module, x = Calls(lambda x, _: Square.apply(x)), torch.ones(2, requires_grad=True)
    with offloaded(module):
        loss = 3 * module(x).sum()
        assert torch.autograd.grad(loss, x, retain_graph=True)[0].tolist() == [6, 6]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_wrapper_that_goes_around_the_hooks_is_warned_of(caplog):
    module = chain()
    with offloaded(module):
        checkpoint(module, rows(), use_reentrant=False).sum().backward()
        assert not caplog.text
        module.forward(rows())
    assert "offload the wrapper instead" in caplog.text


def second_derivative(module):
    x = rows().requires_grad_()
    torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()
    return gradients(module)


def backward_within_the_forward(module):
    x = rows().requires_grad_()
    with module[2].register_forward_hook(lambda _, __, y: y + torch.autograd.grad(y.sum(), x, retain_graph=True)[0]):
        module(x).sum().backward()
    return gradients(module)


def within_a_checkpoint(module):
    checkpoint(lambda x: module(x).square(), rows(), use_reentrant=False).sum().backward()
    return gradients(module)


@pytest.mark.parametrize("run", [second_derivative, backward_within_the_forward, within_a_checkpoint])
def test_other_ways_to_differentiate(run):
    module = chain()
    expected = run(module)
    with offloaded(module):
        assert_identical(run(module), expected)


def test_with_pytorch_s_checkpoint_wrapper_only_the_blocks_inputs_go():
    module = nn.Sequential(*map(checkpoint_wrapper, chain()))
    expected = chain_step(module)
    with offloaded(module) as rig:
        assert_identical(chain_step(module), expected)
    assert rig.copied["to host"] == 4 * rows().nbytes


def test_each_compute_stream_is_waited_for():
    module = chain()
    expected = chain_step(module)
    with offloaded(module) as rig:
        for stream in (streams.Stream(), streams.Stream()):
            with rig.stream(stream):
                assert_identical(chain_step(module), expected)
    assert rig.pages == 2 * 4  # a pool for each


def test_nothing_moves_without_gradients_in_a_transform_or_in_a_capture():
    module = chain()
    with streams.device() as rig, offload_activations(module):
        with torch.no_grad():
            module(rows())
        with mock.patch.object(_offload, "is_capturing", return_value=True):
            chain_step(module)
    assert (rig.pages, rig.copied) == (0, {})
    expected = torch.func.grad(lambda x: module(x).sum())(rows())
    with offload_activations(module):
        assert torch.equal(torch.func.grad(lambda x: module(x).sum())(rows()), expected)


def test_on_the_cpu_everything_stays():
    module = chain()
    expected = chain_step(module)
    with offload_activations(module) as handle:
        assert_identical(chain_step(module), expected)
        assert not handle._hooks.lanes


def is_saving_hooked():
    x = rows().requires_grad_()
    return x.sin().grad_fn._saved_self is not x


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("then", ["goes on", "removes"])
def test_a_forward_that_fails_leaves_nothing_behind(error, then):
    module = chain()
    expected = chain_step(module)
    with offloaded(module):
        with mock.patch.object(module[2], "function", mock.Mock(side_effect=error)), pytest.raises(error):
            module(rows())
        assert is_saving_hooked() == (error is KeyboardInterrupt)
        if then == "goes on":
            assert_identical(chain_step(module), expected)
            assert not is_saving_hooked()
    assert not is_saving_hooked()


def test_the_handle_undoes_it():
    module = tower()
    expected = step(module)

    def hooks():
        return [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in module.modules()]

    before = hooks()
    with streams.device() as rig:
        handle = offload_activations(module)
        loss = loss_of(module)
        handle.remove()
        handle.remove()
        loss.backward()
        assert_identical(gradients(module), expected)
        rig.copied.clear()
        assert_identical(step(module), expected)
    assert (hooks(), rig.copied, rig.races) == (before, {}, [])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_the_module_offloads_too(duplicate):
    module = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))
    with offloaded(module) as rig:
        expected, pages = chain_step(module), rig.pages
        assert_identical(chain_step(duplicate(module)), expected)
    assert rig.pages == 2 * pages


@pytest.mark.on_demand
@pytest.mark.parametrize("part", ["module", "blocks"])
def test_compiled(part):
    module = chain()
    expected = chain_step(module)
    for each in [module] if part == "module" else module:
        each.compile(backend="aot_eager")
    rig = streams.Device()  # as a mode, it would keep the compiler away
    with mock.patch.multiple(_transfers, streams_of=lambda _: rig, new_page=rig.new_page), offload_activations(module):
        assert_identical(chain_step(module), expected)
    assert rig.pages == 4


def test_it_names_the_mistake():
    module = tower()
    with pytest.raises(TypeError, match="takes a module, such as the vision encoder, not a generator"):
        offload_activations(module.parameters())
    with pytest.raises(TypeError, match="ModuleList has no forward"):
        offload_activations(module.blocks)
    with offload_activations(module), pytest.raises(RuntimeError, match="offloaded already"):
        offload_activations(module)
