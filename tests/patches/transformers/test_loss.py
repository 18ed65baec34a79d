"""The loss patches and `token_logprobs`, on whole models."""

import pytest
import torch
from transformers.loss import loss_utils

import accel
from accel._loss import _head
from accel._models import tiny_model
from accel._models._building import transformers_release
from helpers import assert_close, fallbacks, kernel_calls, on_demand

each_mode = pytest.mark.parametrize("fused_loss", [False, True])


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(_head, "CHUNK_BYTES", 4 * 263 * 4)


@pytest.fixture
def model():
    return tiny_model.build().train()


def labelled(device="cpu"):
    batch = tiny_model.batch(device)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] > 255, -100)}


def patch(**options):
    accel.patch_all(only="loss", strict=True, **options)


def gradients(model, loss):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def step(model, batch):
    output = model(**batch)
    return {"loss": output.loss, **gradients(model, output.loss)}, output.logits


def assert_as_stock(model, batch, fused_loss, backend="cpu"):
    stock, stock_logits = step(model, batch)
    patch(fused_loss=fused_loss)
    with kernel_calls(backend) as calls:
        found, logits = step(model, batch)
    assert_close(found, stock, 1e-4)
    assert_close(logits, None if fused_loss else stock_logits)
    assert calls["cross_entropy"]
    return calls["cross_entropy"]


@each_mode
def test_the_step_is_stocks(target, fused_loss):
    model, batch = tiny_model.build().train().to(target.device), labelled(target.device)
    assert assert_as_stock(model, batch, fused_loss, target.backend) == (3 if fused_loss else 1)
    assert not fallbacks()


@each_mode
@pytest.mark.parametrize("case", ["accumulation", "shift_labels", "logits_to_keep", "ignore_index", "tied", "frozen"])
def test_the_training_contract(model, fused_loss, case):
    batch = labelled()
    if case == "tied":
        model.lm_head.weight = model.get_input_embeddings().weight
    elif case == "frozen":
        model.model.requires_grad_(False)
    batch |= {
        "accumulation": {"num_items_in_batch": torch.tensor(37)},
        "shift_labels": {"shift_labels": batch["labels"].flip(1)},
        "logits_to_keep": {"logits_to_keep": 4, "labels": batch["labels"][:, -4:]},
        "ignore_index": {"ignore_index": 5, "labels": batch["input_ids"]},
    }.get(case, {})
    assert_as_stock(model, batch, fused_loss)


@each_mode
@pytest.mark.skipif(transformers_release() < (5, 0), reason="the model returns no router logits")
def test_the_balancing_loss(fused_loss):
    model, batch = tiny_model.build("qwen3_vl_moe").train(), labelled()
    model.config.text_config.router_aux_loss_coef = 1.0
    assert model(**batch, output_router_logits=True).loss > model(**batch).loss + 1
    assert_as_stock(model, batch | {"output_router_logits": True}, fused_loss)


@each_mode
def test_every_label_ignored(model, fused_loss):
    patch(fused_loss=fused_loss)
    found, _ = step(model, labelled() | {"labels": torch.full((2, 18), -100)})
    assert found.pop("loss").isnan()  # as stock's
    assert not any(gradient.any() for gradient in found.values())


@each_mode
def test_a_label_outside_the_vocabulary(model, fused_loss):
    patch(fused_loss=fused_loss)
    with pytest.raises(IndexError, match="label 263 is outside"):
        model(**labelled() | {"labels": torch.full((2, 18), 263)})


def test_logits_come_back_in_evaluation_without_labels_and_without_the_option(model):
    patch(fused_loss=True)
    assert model(**tiny_model.batch()).logits.shape == model.eval()(**labelled()).logits.shape == (2, 18, 263)
    patch()
    assert model.train()(**labelled()).logits.shape == (2, 18, 263)


def test_the_default_saves_no_fp32_copy_of_the_logits(model):
    patch()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model.bfloat16()(**labelled())
    assert {t.dtype for t in saved if t.shape == (36, 263)} == {torch.bfloat16}


def with_dora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], use_dora=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 3)
    return model


def offloaded(model):
    pytest.importorskip("accelerate").cpu_offload(model.lm_head.requires_grad_(False), torch.device("cpu"))
    return model


each_head = pytest.mark.parametrize("meddle", [hooked, with_dora, on_demand(offloaded)])
WHY_CALLED = {
    hooked: ("hooked", "Linear"),
    with_dora: ("unsupported", "the LM head"),
    offloaded: ("sharded", "Linear"),
}


@each_head
def test_a_head_that_is_not_bare_is_called(model, meddle):
    assert assert_as_stock(meddle(model), labelled(), fused_loss=True) == 1
    assert fallbacks("fused_loss") == {WHY_CALLED[meddle]}


@pytest.mark.parametrize("where", ["model", "transformers", "torch"])
def test_a_replaced_loss_is_called(model, monkeypatch, where):
    places = {
        "model": (model, "loss_function", "the loss function"),
        "transformers": (loss_utils, "fixed_cross_entropy", "fixed_cross_entropy"),
        "torch": (torch.nn.functional, "cross_entropy", "cross_entropy"),
    }
    owner, name, subject = places[where]
    patch(fused_loss=True)
    monkeypatch.setattr(owner, name, lambda *args, **options: torch.tensor(7.0))
    assert model(**labelled()).loss == 7
    assert fallbacks("fused_loss") == {("replaced", subject)}


def stock_logprobs(model, labels, **batch):
    vocab = torch.distributions.Categorical(logits=model(**batch).logits[:, :-1].float() / 0.7)
    return [t * (labels[:, 1:] != -100) for t in (vocab.log_prob(labels[:, 1:].clamp(min=0)), vocab.entropy())]


def assert_logprobs_as_stock(model, batch, backend="cpu"):
    def with_gradients(logprobs, entropy):
        advantages = torch.arange(34, device=logprobs.device).view(2, 17).cos()
        return {"logprobs": logprobs, "entropy": entropy, **gradients(model, (advantages * logprobs + entropy).sum())}

    stock = with_gradients(*stock_logprobs(model, **batch))
    with kernel_calls(backend) as calls:
        found = accel.token_logprobs(model, temperature=0.7, entropy=True, **batch)
    assert_close(with_gradients(found.logprobs, found.entropy), stock, 1e-4)
    return calls["cross_entropy"]


def test_token_logprobs(model):
    assert assert_logprobs_as_stock(model, labelled()) == 3
    patch(fused_loss=True)
    with torch.inference_mode():
        found = accel.token_logprobs(model, **labelled())
    assert found.entropy is None
    assert_close(-found.logprobs.sum() / 10, model(**labelled()).loss)
    assert not fallbacks()
    assert model.lm_head._forward_hooks == model.lm_head._forward_pre_hooks == {}


@each_head
def test_token_logprobs_calls_a_head_that_is_not_bare(model, meddle):
    assert assert_logprobs_as_stock(meddle(model), labelled()) == 1
    assert fallbacks("token_logprobs") == {WHY_CALLED[meddle]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"labels": torch.ones(2, 17, dtype=torch.long)}, ValueError, r"the shape \[2, 17\].*\[2, 18\]"),
        ({"labels": torch.ones(2, 18)}, TypeError, "tensor of integers"),
        ({"logits_to_keep": 3}, ValueError, "do not use logits_to_keep"),
    ],
)
def test_token_logprobs_names_bad_input(model, change, error, message):
    with pytest.raises(error, match=message):
        accel.token_logprobs(model, **labelled() | change)
    assert model.lm_head._forward_hooks == model.lm_head._forward_pre_hooks == {}


def test_token_logprobs_refuses_a_model_that_changes_its_logits(model):
    model.register_forward_hook(lambda module, args, output: {"logits": output.logits.tanh()})
    with pytest.raises(RuntimeError, match="changes the logits after lm_head"):
        accel.token_logprobs(model, **labelled())


@pytest.mark.on_demand
@pytest.mark.parametrize(("fused_loss", "fullgraph"), [(False, True), (True, False), (True, True)])
def test_compiled(model, fused_loss, fullgraph):
    model.model.visual.requires_grad_(False)
    batch = {name: labelled()["input_ids"] % 200 for name in ("input_ids", "labels")}
    stock, expected = step(model, batch)[0], accel.token_logprobs(model, **batch).logprobs
    patch(fused_loss=fused_loss)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    with kernel_calls("cpu") as calls:
        assert_close(list(step(compiled, batch)[0].values()), list(stock.values()), 1e-4)
    assert calls["cross_entropy"]
    assert (("compiling", "fullgraph=True") in fallbacks("fused_loss")) == (fused_loss and fullgraph)
    assert_close(accel.token_logprobs(torch.compile(model, backend="eager"), **batch).logprobs, expected)


@each_mode
def test_the_host_reads_nothing_during_graph_capture(model, monkeypatch, fused_loss):
    stock = model(**labelled()).loss
    patch(fused_loss=fused_loss)
    model(**labelled())  # the warm-up that capture needs
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    assert_close(model(**labelled()).loss, stock)
    with pytest.raises(RuntimeError, match="a label is outside the vocabulary"):  # which is the device's assertion
        model(**labelled() | {"labels": torch.full((2, 18), 263)})


def halve_through_numpy(logits):
    logits.detach().numpy()[:] *= 0.5


@pytest.mark.parametrize("edit", [halve_through_numpy, lambda logits: logits.detach().mul_(0.5)])
def test_logits_may_be_changed_before_the_backward(model, edit):
    def edited_step():
        output = model(**labelled())
        edit(output.logits)
        return gradients(model, output.loss)

    stock = edited_step()
    patch()
    with kernel_calls("cpu") as calls:
        assert_close(edited_step(), stock, 1e-4)
    assert calls["cross_entropy"]


def test_logits_that_a_hook_kept_may_be_changed_before_the_backward_of_token_logprobs(model):
    def logprob_gradients(edit):
        logprobs = accel.token_logprobs(model, **labelled()).logprobs
        edit(kept.pop())
        return gradients(model, logprobs.sum())

    kept = []
    model.lm_head.register_forward_hook(lambda module, args, logits: kept.append(logits))
    assert_close(logprob_gradients(halve_through_numpy), logprob_gradients(id), 0)


@pytest.mark.parametrize("state", ["active", "disabled", "hooked", "scaled"])
def test_a_head_in_modules_to_save(model, state):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]))
    head = model.base_model.model.lm_head
    copy = head.modules_to_save["default"]
    copy.weight.data.mul_(3)  # as training would part it from the original
    if state == "disabled":
        head.enable_adapters(False)
    elif state == "hooked":
        copy.register_forward_hook(lambda module, args, logits: 2 * logits)
    elif state == "scaled":
        head._forward_wrapped = lambda x: 2 * copy(x)
    stock, logits = step(model, labelled())
    logprobs = logits.log_softmax(-1)[:, :-1].gather(2, labelled()["labels"][:, 1:, None].clamp(min=0))[..., 0]
    patch(fused_loss=True)
    assert_close(step(model, labelled())[0], stock, 1e-4)
    assert_close(accel.token_logprobs(model, **labelled()).logprobs, logprobs * (labelled()["labels"][:, 1:] >= 0))
    expected = {"hooked": {("hooked", "Linear")}, "scaled": {("unsupported", "the LM head")}}.get(state, set())
    assert fallbacks("fused_loss") == fallbacks("token_logprobs") == expected
