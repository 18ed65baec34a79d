"""Code that uses the mask of a packed row gets stock's."""

import copy
import pickle

import family_models
import pytest
import torch

import accel
from accel.batching import pack
from helpers import assert_close, fallbacks, wrap_forward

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
