"""Code that uses the mask of a packed row gets stock's."""

import contextlib
import copy
import io
import pickle

import family_models
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import accel
from accel._models._building import transformers_release
from accel.batching import pack
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.packing.mask import Bounds, PackedMask, Tree
from helpers import assert_close, fallbacks, wrap_forward
from shared_batches import GROUP, batch_of, like_stock, step

KEPT = torch.tensor([0, 1, 3, 4, 5, 6, 7, 9, 10, 11])


def prune(layer, args, options):
    mask, tables = options["attention_mask"], options["position_embeddings"]
    changes = {"attention_mask": mask[:, :, KEPT][..., KEPT], "position_embeddings": [t[:, KEPT] for t in tables]}
    return (args[0][:, KEPT],), options | changes


def unmask_in_place(layer, args, options):
    options["attention_mask"][..., 0] = True


def unmask_through_numpy(layer, args, options):
    options["attention_mask"].numpy()[..., 0] = True


def make_additive(layer, args, options):
    return args, options | {"attention_mask": options["attention_mask"].float().log() + torch.arange(12) / 5}


@pytest.fixture
def model():
    return family_models.build("qwen3_vl").train()


def logits_of(model):
    batch = pack([{"input_ids": torch.arange(5, 5 + n)} for n in (5, 7)], model.config)
    return model(**{name: value for name, value in batch.items() if "labels" not in name}).logits


each_change = pytest.mark.parametrize(
    ("change", "index"), [(prune, 1), (unmask_in_place, 0), (unmask_through_numpy, 0), (make_additive, 0)]
)


@each_change
def test_a_layers_hook_that_changes_the_mask(model, change, index):
    layer, kinds = model.model.language_model.layers[index], set()
    layer.register_forward_pre_hook(lambda *call: kinds.add(type(call[2]["attention_mask"])), with_kwargs=True)
    layer.register_forward_pre_hook(change, with_kwargs=True)
    stock = logits_of(model)
    accel.patch_all(strict=True)
    assert_close(logits_of(model), stock)
    assert kinds == {torch.Tensor}
    assert fallbacks("packed_attention") == {("hooked", "Qwen3VLTextDecoderLayer")}


@each_change
def test_a_wrapper_that_changes_the_mask(model, change, index):
    wrap_forward(model.model.language_model.layers[index], change)
    stock = logits_of(model)
    accel.patch_all(strict=True)
    assert_close(logits_of(model), stock)
    assert fallbacks("packed_attention") == {("unsupported", "other code")}


@pytest.mark.parametrize("export", [copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask)), torch.from_dlpack])
def test_a_mask_that_leaves_the_dispatcher_is_stocks(model, export):
    masks = []
    wrap_forward(model.model.language_model.layers[0], lambda *call: masks.append(export(call[2]["attention_mask"])))
    logits_of(model)
    accel.patch_all(strict=True)
    logits_of(model)
    assert type(masks[1]) is torch.Tensor
    assert torch.equal(*masks)


def test_layers_before_the_mask_was_built_are_recomputed_without_it(model):
    def read(layer, args, options):
        options["attention_mask"].sum()

    def gradient():
        return torch.autograd.grad(logits_of(model).square().sum(), model.get_input_embeddings().weight)

    model.gradient_checkpointing_enable({"use_reentrant": False})
    wrap_forward(model.model.language_model.layers[1], read)
    stock = gradient()
    accel.patch_all(strict=True)
    assert_close(gradient(), stock, 1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_unpatching_in_the_middle_of_a_forward(model, mode):
    stock = logits_of(model)
    accel.patch_all(strict=True)
    model.model.language_model.layers[0].register_forward_hook(lambda *_: accel.unpatch_all())
    with mode():
        assert_close(logits_of(model), stock)


def packed():
    return Bounds([2, 3], 1, torch.device("cpu"))


def tree():
    real, cpu = torch.ones(2, 3, dtype=torch.bool), torch.device("cpu")
    return Tree(Layout.of(real, ~real, [0, 0], [0, 1], cpu), cpu)


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def freed_and_refilled(mask):
    storage, values = mask.untyped_storage(), mask.clone()
    storage.resize_(0).resize_(values.numel()).copy_(values.untyped_storage())
    return mask


def with_other_data(mask):
    alias = mask.detach()
    alias.data = torch.ones(2, dtype=torch.bool)
    return alias.shape, alias, mask


def edited_under_inference_mode_first(mask):
    with torch.inference_mode():
        mask.sum()
    return mask.fill_(True)


USES = {
    "storage": lambda mask: (mask.untyped_storage().tolist(), mask.untyped_storage().data_ptr() == mask.data_ptr()),
    "an alias's storage": lambda mask: mask.detach().untyped_storage().data_ptr() == mask.data_ptr(),
    "a write to the storage": lambda mask: (mask.untyped_storage().fill_(1).nbytes(), mask),
    "a new storage": freed_and_refilled,
    "a new shape": lambda mask: (mask.squeeze_(1).shape, mask.shape, mask.dim(), mask.detach()),
    "data": with_other_data,
    "shared memory": lambda mask: mask.share_memory_().is_shared(),
    "a parameter": lambda mask: (mask.sum(), torch.nn.Parameter(mask, requires_grad=False).shape),
    "text": lambda mask: (repr(mask), f"{mask}"),
    "a file": saved_and_loaded,
    "a copy": lambda mask: (copy.copy(mask), copy.deepcopy({"mask": mask})["mask"], torch.as_tensor(mask)),
    "the version": lambda mask: mask.fill_(True)._version - mask._version,
    "inference mode": edited_under_inference_mode_first,
    "vmap": torch.vmap(torch.sum),
    "compiled": lambda mask: torch.compile(lambda each: each.sum(-1) + len(each), backend="eager")(mask),
}


def plain(value):
    return [*map(plain, value)] if type(value) is tuple else value.tolist() if torch.is_tensor(value) else value


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("bounds", [packed, tree])
def test_it_does_what_a_plain_tensor_does(monkeypatch, bounds, use):
    monkeypatch.setattr("accel.patches.transformers.packing.mask.is_on", lambda name: True)
    assert plain(USES[use](PackedMask(bounds()))) == plain(USES[use](bounds().built()))


def test_what_wrappers_ask_of_an_argument_does_not_build_it():
    mask = PackedMask(packed())
    alias = mask.detach().to("cpu", non_blocking=True)
    alias.requires_grad = False
    assert (alias.shape, alias.dtype, alias.device.type) == ((1, 1, 5, 5), torch.bool, "cpu")
    assert not any([torch.is_floating_point(alias), alias.is_cuda, alias.requires_grad])
    assert mask.bounds.dense is None


@contextlib.contextmanager
def offloading(model):
    """Tells weights by their storage, and copies all else to new tensors."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def offload(tensor):
        is_weight = tensor.untyped_storage().data_ptr() in weights
        return tensor if is_weight else torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor):
        yield


def saving_its_masks(model_type, attention="sdpa"):
    """This wrapper hands the layers' keywords to the checkpoint as inputs."""
    if model_type == "qwen3_5" and (transformers_release() < (5, 5) or (5, 13) <= transformers_release() < (5, 16)):
        pytest.skip("this release's delta net takes no mask of ours")
    model = family_models.with_long_memory() if model_type == "qwen3_5" else family_models.build(model_type)
    model.set_attn_implementation(attention)
    layers = model.get_decoder().layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)
    return model.train()


@pytest.mark.filterwarnings("ignore:.*REENTRANT")
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_an_offloader_on_a_packed_row(model_type):
    model, ids = saving_its_masks(model_type), torch.arange(5, 17)[None]

    def gradient(*batches):
        with offloading(model):
            loss = sum(model(**batch, use_cache=False).logits.square().sum() for batch in batches)
        model.zero_grad()
        loss.backward()
        return model.get_input_embeddings().weight.grad

    stock = gradient({"input_ids": ids[:, :6]}, {"input_ids": ids[:, 6:]})
    accel.patch_all(strict=True)
    assert_close(gradient({"input_ids": ids, "position_ids": torch.arange(6).repeat(4, 1, 2)}), stock, 2e-4)


@pytest.mark.filterwarnings("ignore:.*REENTRANT")
@pytest.mark.parametrize(
    ("model_type", "attention"), [("qwen3_vl", "sdpa"), ("qwen3_vl", "eager"), ("qwen3_5", "sdpa")]
)
def test_an_offloader_on_a_compact_batch(model_type, attention):
    model = saving_its_masks(model_type, attention)

    def offloaded():
        with offloading(model):
            return step(model, batch_of(GROUP))

    assert like_stock(offloaded, 2e-4).shared_tokens
