"""A checkpoint's MTP head is saved with the model, and the model itself stays stock's."""

import copy
import gc
import shutil
import weakref

import family_models
import pytest
import torch
from mtp_models import MODEL_TYPES, assert_equal, load, release, samples, saved
from safetensors.torch import load_file

import accel
from helpers import fallbacks, on_demand


@pytest.mark.parametrize(
    ("model_type", "stacked", "shard_size"),
    [("qwen3_5", False, "1GB"), ("qwen3_5_moe", False, "1MB"), on_demand("qwen3_5_moe", True, "1GB")],
)
def test_the_head_is_saved_bit_for_bit_beside_stock_s_tensors(released, tmp_path, model_type, stacked, shard_size):
    source = released(model_type, stacked=stacked, sharded=True)
    stock = load(source, dtype=torch.bfloat16)
    stock.save_pretrained(tmp_path / "stock")
    assert not saved(tmp_path / "stock")
    accel.patch_all(strict=True)
    model = load(source, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "ours", max_shard_size=shard_size)
    assert_equal(saved(tmp_path / "ours", ""), saved(tmp_path / "stock", "") | saved(source))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert dict(model.named_modules()).keys() == dict(stock.named_modules()).keys()
    assert vars(model).keys() == vars(stock).keys()
    assert not fallbacks("mtp")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_from_before_patching_is_saved_over_its_source(tmp_path, sharded):
    head = release(tmp_path, sharded=sharded)
    model = load(tmp_path)
    accel.patch_all(strict=True)
    for _ in range(2):
        model.save_pretrained(tmp_path, max_shard_size="1MB" if sharded else "1GB")
        assert_equal(saved(tmp_path), head)
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    assert_equal(saved(tmp_path / "copy"), head)


def test_the_head_outlasts_its_source_and_not_its_model(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    head = release(tmp_path / "a/b")
    accel.patch_all(strict=True)
    model = load(tmp_path / "a", subfolder="b")
    shutil.rmtree(tmp_path / "a")
    model.save_pretrained(tmp_path / "c")
    assert_equal(saved(tmp_path / "c"), head)
    kept = weakref.ref(dict(accel.vllm_weights(model))["mtp.fc.weight"])
    assert kept() is not None
    del model
    gc.collect()
    assert kept() is None


def test_a_model_from_the_hub_s_cache(released, tmp_path, monkeypatch):
    repository = tmp_path / "models--Qwen--Tiny"
    shutil.copytree(released(sharded=True), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = load("Qwen/Tiny", local_files_only=True)
    accel.patch_all(strict=True)
    model.save_pretrained(tmp_path / "saved")
    assert_equal(saved(tmp_path / "saved"), saved(released(sharded=True)))


@pytest.mark.parametrize("how", ["removed", "never saved", "another size", "from a config"])
def test_a_head_that_cannot_be_had_is_reported(tmp_path, caplog, how):
    changes = {"never saved": lambda _: {}, "another size": lambda head: head | {"mtp.norm.weight": torch.ones(3)}}
    release(tmp_path / "a", change=changes.get(how, dict))
    model = family_models.build("qwen3_5") if how == "from a config" else load(tmp_path / "a")
    model.config.text_config.mtp_num_hidden_layers = 1
    if how == "removed":
        shutil.rmtree(tmp_path / "a")
    accel.patch_all(strict=True)
    model.save_pretrained(tmp_path / "b")
    assert not saved(tmp_path / "b")
    assert fallbacks("mtp") == {("failed", "the model" if how == "from a config" else "the checkpoint")}
    assert str(tmp_path / "b") in caplog.text


def test_a_config_without_a_head_gets_none_and_no_warning(released, tmp_path):
    accel.patch_all(strict=True)
    model = load(released())
    model.config.text_config.mtp_num_hidden_layers = 0
    for each in (model, family_models.build("qwen3_5")):
        each.save_pretrained(tmp_path)
        assert not saved(tmp_path)
    assert not fallbacks("mtp")


def test_adapters_leave_the_head_alone_and_the_merged_model_has_it(released, tmp_path):
    peft = pytest.importorskip("peft")
    accel.patch_all(strict=True)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load(released()), config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert not any("mtp" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert_equal({name: t for name, t in accel.vllm_weights(adapted) if "mtp" in name}, saved(released()))
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_equal(saved(tmp_path / "merged"), saved(released()))

    model = load(released())
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "added")
    assert not any("mtp" in name for name in load_file(tmp_path / "added/adapter_model.safetensors"))


def test_trainer_s_checkpoints_have_the_head_and_resume(released, tmp_path):
    transformers = pytest.importorskip("transformers")
    accel.patch_all(strict=True)
    for steps, resume in [(1, None), (2, True)]:
        options = {"max_steps": steps, "save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(load(released()), arguments, lambda _: samples()[2], train_dataset=[0] * 16)
        trainer.train(resume_from_checkpoint=resume)
        assert_equal(saved(tmp_path / f"checkpoint-{steps}"), saved(released()))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_vllm_weights_has_the_head_without_patching(released, model_type):
    weights = dict(accel.vllm_weights(load(released(model_type), dtype=torch.bfloat16)))
    expected = {name: tensor.bfloat16() for name, tensor in saved(released(model_type)).items()}
    assert_equal({name: t for name, t in weights.items() if name.startswith("mtp.")}, expected)


def test_an_fp8_head_is_expanded_for_a_model_that_is_not_quantised(tmp_path):
    name, scales = "mtp.layers.0.mlp.up_proj.weight", torch.tensor([[2.0], [0.25]])  # 192 rows, in blocks of 128

    def quantised(head):
        return head | {name: head[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    head = release(tmp_path / "a", change=quantised)
    accel.patch_all(strict=True)
    load(tmp_path / "a").save_pretrained(tmp_path / "b")
    weight, _ = head[name].bfloat16(), head.pop(f"{name}_scale_inv")
    assert_equal(saved(tmp_path / "b"), head | {name: torch.cat([weight[:128] * 2, weight[128:] / 4])})


@pytest.mark.parametrize("size", [8, None], ids=["shorter", "as long"])
def test_a_source_that_is_written_over_in_place_costs_only_the_head(tmp_path, size):
    release(folder := tmp_path / "source")
    accel.patch_all(strict=True)
    model = load(folder).double()  # so that its own weights are no longer the file's pages
    file = folder / "model.safetensors"
    file.write_bytes(bytes(size or file.stat().st_size))
    model.save_pretrained(tmp_path / "tuned")
    assert not any(name.startswith("mtp.") for name in saved(tmp_path / "tuned"))
    assert fallbacks("mtp") == {("failed", "the checkpoint")}
