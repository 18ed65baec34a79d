"""The MTP head's loss and gradients against plain PyTorch, and what becomes of the trained head."""

import family_models
import pytest
import torch
from mtp_models import (
    MODEL_TYPES,
    assert_equal,
    gradients,
    labels_of,
    load,
    plain_gradients,
    plain_loss,
    samples,
    saved,
    with_stacks,
)

import accel
from accel._dispatch._accuracy import full_fp32
from accel._loss import _head
from accel._models import tiny_inputs
from accel._models._building import transformers_release
from accel.speculation import mtp_loss, train_mtp
from helpers import assert_close, fallbacks, kernel_calls, on_demand, slow_in_triton


def padded():
    batch = family_models.batch("qwen3_5")
    real = batch["attention_mask"].bool()
    return batch | {"labels": labels_of(batch["input_ids"]).masked_fill(~real.roll(1, 1), -100)}


def packed(model):
    if transformers_release() < (5, 20):
        pytest.skip("accel.batching does not pack for Qwen3.5 on this release")
    return accel.batching.pack(samples(), model.config)


def trainable(folder, patch=None, **options):
    accel.patch_all(strict=True, **patch or {})
    model = load(folder).train()
    train_mtp(model, **options)
    return model


def results(model, loss):
    loss.backward()
    return gradients(model.named_parameters()) | {"loss": loss.detach()}


@pytest.mark.parametrize(
    ("model_type", "layout", "patch", "options"),
    [
        ("qwen3_5", "padded", {}, {"depths": 2, "weight": 0.5}),
        ("qwen3_5_moe", "packed", {"fused_loss": True}, {}),
        ("qwen3_5", "packed", {}, {"alone": True, "weight": 1}),
        on_demand("qwen3_5", "padded", {"compact": True, "fused_loss": True}, {}),
        on_demand("qwen3_5_moe", "padded", {"fused_loss": True}, {"alone": True, "weight": 1}),
        on_demand("qwen3_5", "padded", {"only": "mtp"}, {"alone": True, "weight": 1}),
        on_demand("qwen3_5", "packed", {"compact": True}, {"depths": 1}),
        on_demand("qwen3_5_moe", "padded", {"only": "mtp"}, {"depths": 5}),
    ],
)
def test_loss_and_gradients(released, model_type, layout, patch, options):
    expected = plain_gradients(released(model_type), samples()[: 2 if layout == "padded" else 3], **options)
    model = trainable(released(model_type), patch, **options)
    output = model(**padded() if layout == "padded" else packed(model))
    assert_close(results(model, output.loss), expected, 1e-4)
    assert (output.logits is None) == ("alone" in options or "fused_loss" in patch)
    assert not fallbacks("mtp") | fallbacks("compact") | fallbacks("token_logprobs")


@slow_in_triton
def test_the_logits_are_built_a_chunk_at_a_time(released, target, monkeypatch):
    expected = plain_gradients(released(), samples()[:2], alone=True, weight=1)
    monkeypatch.setattr(_head, "CHUNK_BYTES", 1 << 13)
    model = trainable(released(), alone=True).to(target.device)
    batch = {name: tensor.to(target.device) for name, tensor in padded().items()}
    with full_fp32(model.device), kernel_calls(target.backend) as calls:
        found = results(model, model(**batch).loss)
    assert_close({name: tensor.cpu() for name, tensor in found.items()}, expected, 1e-4)
    assert calls["cross_entropy"] + calls["linear_cross_entropy"] > 1


def test_a_row_that_is_packed_by_its_position_ids_alone(released):
    parts = [{"input_ids": torch.arange(first, first + length)[None]} for first, length in [(3, 7), (40, 1), (90, 6)]]
    parts = [part | {"labels": part["input_ids"], "mm_token_type_ids": part["input_ids"] * 0} for part in parts]
    expected = plain_gradients(released(), parts)
    model = trainable(released())
    ids = torch.cat([part["input_ids"] for part in parts], 1)
    positions = torch.cat([torch.arange(length) for length in (7, 1, 6)])[None]
    loss = model(
        input_ids=ids, labels=ids.masked_fill(positions == 0, -100), position_ids=positions, use_cache=False
    ).loss
    assert_close(results(model, loss), expected, 1e-4)


def test_accumulation_and_micro_batches_give_one_batch_s_gradients(released):
    expected = plain_gradients(released(), samples())
    model, count = trainable(released()), sum((each["labels"][:, 1:] >= 0).sum() for each in samples())
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    loss = sum(model(**each, num_items_in_batch=count).loss for each in samples())
    assert_close(results(model, loss), expected, 1e-4)

    model.zero_grad()
    lengths = []
    model.mtp.layers[0].register_forward_hook(lambda _, args, output: lengths.append(output.shape[:2]))
    loss = mtp_loss(model, [padded(), samples()[2]])
    assert lengths == [(1, sum(each["input_ids"].numel() for each in samples()))] * 3  # one call for each depth
    assert_close(results(model, loss), expected, 1e-4)


def test_a_batch_without_labels_gives_zero_gradients(released):
    model = trainable(released(), alone=True)
    found = results(model, model(input_ids=torch.tensor([[1, 2]]), labels=torch.tensor([[-100, -100]])).loss)
    assert len(found) == 16
    assert not any(tensor.any() for tensor in found.values())


def test_in_evaluation_the_loss_is_the_same_and_there_are_logits(released):
    model = trainable(released(), alone=True)
    loss, output = model(**padded()).loss, model.eval()(**padded())
    assert_close(output.loss, loss)
    assert output.logits is not None


@pytest.mark.on_demand
def test_in_bf16_and_under_autocast(released):
    expected = plain_gradients(released(), samples()[:2], alone=True, weight=1)
    model = trainable(released(), alone=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**padded()).loss
    assert_close(results(model, loss), expected, 0.1)
    assert_close(model.bfloat16()(**padded()).loss, expected["loss"], 0.01)


def train(model, folder, batches, steps=1, resume=None, **options):
    transformers = pytest.importorskip("transformers")
    options |= {"max_steps": steps, "save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    options |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=1, **options)
    trainer = transformers.Trainer(model, arguments, lambda rows: batches[rows[0]], train_dataset=range(len(batches)))
    trainer.train(resume_from_checkpoint=resume)
    return model


@pytest.mark.parametrize("model_type", ["qwen3_5", on_demand("qwen3_5_moe")])
def test_trainer_trains_saves_and_resumes_the_head(released, tmp_path, model_type):
    source, parts = released(model_type), samples()[:2]
    steps = [plain_gradients(source, [part]) for part in parts]  # Trainer takes the mean for this model
    checkpointing = (
        "activation"
        if hasattr(family_models.model_class(model_type), "activation_checkpointing_enable")
        else "gradient"
    )
    options = {"gradient_accumulation_steps": 2, f"{checkpointing}_checkpointing": True}
    model = train(trainable(source), tmp_path, parts, **options)
    before, after = with_stacks(saved(source)), with_stacks(saved(tmp_path / "checkpoint-1"))
    changes = {name: (before[name] - after[name]) / 0.1 for name in before}
    assert_close(changes, {name: (steps[0][name] + steps[1][name]) / 2 for name in before}, 1e-2)
    assert_equal({name: t for name, t in accel.vllm_weights(model) if "mtp" in name}, after)
    assert_equal(trainable(tmp_path / "checkpoint-1").mtp.state_dict(prefix="mtp."), after)

    resumed = train(trainable(source), tmp_path, parts, 2, True, **options)
    expected = train(model, tmp_path / "on", parts, **options)
    assert_close(resumed.mtp.state_dict(), expected.mtp.state_dict())


@pytest.mark.parametrize("whole", [False, on_demand(True)], ids=["adapters", "modules_to_save"])
def test_with_lora(released, tmp_path, whole):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["mtp"] if whole else None)
    model = train(peft.get_peft_model(trainable(released(), weight=1), config), tmp_path, [padded()]).eval()
    loss = model(**padded()).loss
    synced = {name: tensor for name, tensor in accel.vllm_weights(model) if "mtp" in name}
    assert not torch.equal(synced["mtp.fc.weight"], saved(released())["mtp.fc.weight"])

    again = peft.PeftModel.from_pretrained(trainable(released(), weight=1), tmp_path / "checkpoint-1")
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(saved(tmp_path / "merged"), synced)
    accel.unpatch_all()
    assert_close(loss, plain_loss(load(tmp_path / "merged"), saved(tmp_path / "merged"), samples()[:2], weight=1))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_new_head(released, tmp_path, model_type):
    accel.patch_all(strict=True)
    model, state = family_models.build(model_type), torch.get_rng_state()
    with pytest.raises(ValueError, match="new=True"):
        train_mtp(model)
    train_mtp(model, new=True)
    assert torch.equal(torch.get_rng_state(), state)
    model.save_pretrained(tmp_path)
    shapes = [
        {name: t.shape for name, t in with_stacks(saved(each)).items()} for each in (tmp_path, released(model_type))
    ]
    assert shapes[0] == shapes[1]
    assert load(tmp_path).config.text_config.mtp_num_hidden_layers == 1
    assert_close(model(**padded()).loss, plain_loss(load(tmp_path), saved(tmp_path), samples()[:2]))


def test_a_forward_that_does_not_train_the_head_is_reported(released):
    model = trainable(released())
    model(**padded())
    with torch.no_grad():
        model(input_ids=torch.tensor([[1, 2]]))
    assert not fallbacks("mtp")
    model.model(input_ids=torch.tensor([[1, 2]]))
    assert fallbacks("mtp") == {("unsupported", "the model")}


@pytest.mark.on_demand
def test_trl_goes_around_the_head_s_loss_and_is_reported(released, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"max_steps": 1, "report_to": [], "use_cpu": True, "bf16": False, "disable_tqdm": True}
    texts = datasets.Dataset.from_dict({"text": ["Some words"] * 8})
    tokenizer = tiny_inputs.byte_level_processor(patch_size=4).tokenizer
    trl.SFTTrainer(trainable(released()), trl.SFTConfig(tmp_path, **options), None, texts, None, tokenizer).train()
    assert fallbacks("mtp") == {("unsupported", "the model")}
    assert_equal(saved(tmp_path / "checkpoint-1"), saved(released()))


def test_another_library_s_head_is_left_alone(released):
    model = load(released())
    model.mtp = torch.nn.Linear(2, 2)
    expected = model(**padded()).loss
    accel.patch_all(strict=True)
    assert_close(model(**padded()).loss, expected)
    with pytest.raises(ValueError, match="another library"):
        train_mtp(model)


def test_mistakes_raise(released):
    model = load(released())
    with pytest.raises(RuntimeError, match="patch_all"):
        train_mtp(model)
    accel.patch_all(strict=True)
    with pytest.raises(RuntimeError, match="train_mtp"):
        mtp_loss(model, [samples()[2]])
    with pytest.raises(TypeError, match="Qwen3VL"):
        train_mtp(family_models.build("qwen3_vl"))
    with pytest.raises(ValueError, match="before"):
        train_mtp(torch.nn.Sequential(model))
    for name, value in [("depths", 0), ("depths", 1.5), ("weight", -1), ("weight", float("nan"))]:
        with pytest.raises(ValueError, match=name):
            train_mtp(model, **{name: value})
    train_mtp(model)
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(ValueError, match="input_ids"):
        model(inputs_embeds=torch.zeros(1, 3, 128), labels=ids)
    with pytest.raises(ValueError, match="attention mask"):
        model(input_ids=ids, labels=ids, attention_mask=torch.ones(1, 1, 3, 3).tril().bool())
    with pytest.raises(ValueError, match="labels"):
        mtp_loss(model, [{"input_ids": ids}])


@pytest.mark.on_demand
def test_a_model_whose_head_is_only_kept_compiles_to_one_graph(released):
    model, ids = load(released()).train(), torch.tensor([[1, 2, 3]])
    expected = model(input_ids=ids, labels=ids, use_cache=False).loss
    accel.patch_all(strict=True)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(input_ids=ids, labels=ids, use_cache=False).loss, expected)


@pytest.mark.on_demand
def test_a_compiled_model(released):
    ids = torch.arange(7, 13)[None]
    text = {"input_ids": ids, "mm_token_type_ids": torch.zeros_like(ids), "labels": ids}
    expected = plain_gradients(released(), [text])
    model = trainable(released())
    loss = torch.compile(model, backend="eager")(**text).loss
    assert_close(results(model, loss), expected, 1e-4)
