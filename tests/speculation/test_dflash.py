"""DFlash as the drafter, and the loading of its checkpoints."""

import family_models
import pytest
import torch
import transformers
from dflash_drafts import BLOCK, FULL, SLIDING, THETA, by_definition, check_each_draft, write
from speculating import like_plain

import accel
from accel._models import tiny_model
from accel.benchmarks.runner.counter import counting
from accel.patches.transformers.speculation import dflash
from accel.patches.transformers.speculation.drafter import Accepted, Prompt
from accel.speculation import load_dflash
from generation import cache_of, ending_after, generate, passing, text_batch
from helpers import assert_close, fallbacks, kernel_calls, lacks_tensor_cores, on_demand, slow_in_triton

ASKED = {"speculation_type": "dflash"} if hasattr(transformers.GenerationConfig(), "speculation_type") else {}


@pytest.fixture(scope="module")
def qwen3():
    return family_models.build("qwen3")


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", on_demand("qwen3_vl_moe")])
def test_drafts_with_images_and_video_after_rejections_and_pauses(model_type, tmp_path, monkeypatch):
    """Qwen3-VL adds DeepStack features behind the first layer, whose hidden states the draft reads."""
    # Drafts do not read the last layer, which transformers 4.57 reports before or after the norm, by who is asked.
    model = family_models.build(model_type) if model_type == "qwen3_5" else tiny_model.build(model_type, layers=3)
    batch = family_models.batch(model_type)
    totals = check_each_draft(model, batch, write(tmp_path, model), by_definition(tmp_path), monkeypatch, **ASKED)
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    assert totals.plain_rounds >= 2 * 4
    assert not fallbacks("speculation") | fallbacks("decode_graph")


@pytest.mark.parametrize(
    ("config", "rules"),
    [
        (SLIDING, [(True, 6), (False, None)]),
        on_demand(SLIDING | {"is_causal": False, "sliding_window": 3}, [(False, 3), (False, None)]),
        on_demand(SLIDING | {"sliding_window": 4096}, [(True, 4096), (False, None)]),
        ({"own": {"use_swa": True, "swa_window_size": 20, "causal": False}}, [(False, 20)] * 2),
        ({"own": {"causal": True}}, [(True, None)] * 2),
        (
            {"own": {"block_size": 6}, "block_size": None, "rope_theta": None}
            | {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}},
            FULL,
        ),
    ],
)
def test_each_kind_of_config(qwen3, config, rules, tmp_path, monkeypatch):
    check_each_draft(
        qwen3, text_batch(), write(tmp_path, qwen3, **config), by_definition(tmp_path, rules), monkeypatch, 12
    )


def test_shorter_drafts_and_a_prompt_of_one_token(qwen3, tmp_path, monkeypatch):
    batch = {"input_ids": torch.tensor([[5]]), "attention_mask": torch.tensor([[1]])}
    folder, options = write(tmp_path, qwen3), {"tokens": 9, "is_wrong": lambda *_: False, "num_assistant_tokens": 1}
    assert check_each_draft(qwen3, batch, folder, by_definition(folder), monkeypatch, **options).tokens_per_round == 2


def test_a_context_that_outgrows_its_buffers(qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(dflash, "_LEAST_ROOM", 0)
    monkeypatch.setattr(dflash, "_ALIGNMENT", 1)
    folder = write(tmp_path, qwen3, **SLIDING)
    check_each_draft(qwen3, text_batch(), folder, by_definition(folder, [(True, 6), (False, None)]), monkeypatch)


def started(model, folder, rows=2):
    """A drafter, and the same news for each round."""
    drafter, generator = dflash.DFlash(load_dflash(folder, model), model, None), torch.Generator().manual_seed(0)
    hidden = torch.randn(rows, 9, 2 * model.get_decoder().config.hidden_size, generator=generator)
    hidden, mask = hidden.to(model.device, model.dtype), torch.ones(rows, 9, device=model.device)
    hidden[0, :2], mask[0, :2] = torch.nan, 0
    drafter.start(Prompt(mask.long(), mask, mask.long(), hidden, False))
    return drafter, [Accepted([[1, 2], [3]], hidden[:, -BLOCK:])]


@slow_in_triton
@pytest.mark.cuda_ci
@torch.no_grad()
def test_on_each_device_from_a_graph(target, tmp_path):
    model, dtype = family_models.build("qwen3"), torch.float32 if target.device == "cpu" else torch.bfloat16
    folder, states = write(tmp_path, model, **SLIDING), []
    for each in model, family_models.build("qwen3").to(target.device, dtype):
        accel.patch_all(strict=True, skip=["decode_graph"] if each is model else [])
        drafter, news = started(each, folder)
        step = drafter._step
        drafter._step = lambda *args, step=step: states.append(step(*args)) or states[-1]
        with kernel_calls(target.backend) as calls:
            for _ in range(6):
                drafter.draft(news, BLOCK - 1)
        drafter.close()
    for expected, found in zip(states[:6], states[6:], strict=True):
        assert_close(found.last_hidden_state.float().cpu(), expected.last_hidden_state, 3e-2)
    assert calls["decode_attention"] or lacks_tensor_cores(target.device)
    assert accel.status().decoding.replayed_steps == 2 or target.is_interpreted


@torch.no_grad()
def test_a_draft_does_not_wait_for_the_device(qwen3, tmp_path):
    accel.patch_all(skip="decode_graph")
    drafter, news = started(qwen3, write(tmp_path, qwen3, **SLIDING))
    drafter.draft(news, 2)  # a kernel's first use reads its results
    with counting(qwen3) as totals:
        drafter.draft(news * 2, 2)
    assert not totals["host_syncs"]


@pytest.mark.parametrize("case", ["uneven ends", "samples", on_demand("autocast"), on_demand("a bf16 draft")])
def test_plain_tokens(case, tmp_path):
    model, batch = tiny_model.build(), family_models.without_video(tiny_model.batch())
    draft = load_dflash(write(tmp_path, model, **SLIDING), model)
    draft = draft.bfloat16() if case == "a bf16 draft" else draft
    options = {"uneven ends": ending_after(batch, [3, 8]), "autocast": {"tolerance": 3e-2}}
    options["samples"] = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    with torch.autocast("cpu", enabled=case == "autocast"):
        assert like_plain(model, batch, {"assistant_model": draft, **ASKED}, 8, **options.get(case, {}))[0].rounds


def test_a_chat_goes_on_from_the_callers_cache(qwen3, tmp_path):
    first = generate(qwen3, {"input_ids": torch.tensor([[1, 2, 3]])}, 3)
    batch = {"input_ids": torch.cat([first.sequences, torch.tensor([[7, 8]])], 1)}
    expected = generate(qwen3, batch, 6).sequences
    accel.patch_all(strict=True)
    options = {"assistant_model": load_dflash(write(tmp_path, qwen3), qwen3), **passing(cache_of(first))}
    assert torch.equal(generate(qwen3, batch, 6, **options).sequences, expected)
    assert accel.status().speculation.rounds


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM"),
        ({"model_type": "llama"}, "llama"),
        ({"own": {"conv_kernel_size": 2}}, "conv_kernel_size"),
        ({"input_embedding_scale": 2.0}, "input_embedding_scale"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_theta": None}, "rope_theta"),
        ({"block_size": None}, "block_size"),
        ({"block_size": 1}, "block_size"),
        ({"own": {"mask_token_id": None}}, "mask_token_id"),
        ({"own": {"mask_token_id": 1000}}, "mask_token_id"),
        ({"own": {"target_layer_ids": None}}, "target_layer_ids"),
        ({"own": {"target_layer_ids": [0, 2]}}, "target_layer_ids"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        (SLIDING | {"use_sliding_window": False}, "sliding_window"),
        ({"hidden_size": 64}, "hidden_size"),
        ({"vocab_size": 300}, "vocab_size"),
        ({"num_target_layers": 3}, "num_hidden_layers"),
        ({"intermediate_size": 64}, "layers.0.mlp.down_proj.weight"),
        ({"edit": lambda weights: weights.pop("fc.weight")}, "fc.weight"),
        ({"edit": lambda weights: weights.update(d2t=torch.ones(1))}, "d2t"),
        ({"edit": lambda weights: weights.update({"fc.weight": weights["fc.weight"].char()})}, "fc.weight"),
    ],
)
def test_a_checkpoint_that_is_refused(qwen3, changes, named, tmp_path_factory):
    with pytest.raises(ValueError, match=named):
        load_dflash(write(tmp_path_factory.mktemp("draft"), qwen3, **changes), qwen3)


def test_from_the_hubs_cache_without_running_its_code(qwen3, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--draft", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    write(folder, qwen3, auto_map={"AutoModel": "dflash.DFlashDraftModel"})
    (repository / "refs").mkdir()
    (repository / "refs/tuned").write_text(commit)
    (folder / "dflash.py").write_text("raise SystemExit")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    draft = load_dflash("someone/draft", family_models.build("qwen3").bfloat16(), revision="tuned")
    assert {weight.dtype for weight in draft.parameters()} == {torch.bfloat16}
    assert draft.rotary_emb.inv_freq.dtype == torch.float32


def test_a_folder_without_safetensors(qwen3, tmp_path):
    (write(tmp_path, qwen3) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"no model\*\.safetensors"):
        load_dflash(tmp_path, qwen3)


@pytest.mark.parametrize("asked", [ASKED, {}])
def test_calls_that_cannot_use_the_draft(qwen3, asked, tmp_path):
    draft, batch = load_dflash(write(tmp_path, qwen3), qwen3), {"input_ids": torch.tensor([[1, 2, 3]])}
    with pytest.raises(AttributeError, match="patch_all"):
        qwen3.generate(**batch, assistant_model=draft, max_new_tokens=4, **asked)
    accel.patch_all()
    with pytest.raises(ValueError, match="load_dflash"):
        generate(qwen3, batch, assistant_model=transformers.AutoModel.from_pretrained(tmp_path), **asked)
    with pytest.raises(ValueError, match="num_hidden_layers"):
        generate(tiny_model.build(layers=3), batch, assistant_model=draft, **asked)
    with pytest.raises(ValueError, match="output_attentions"):
        generate(qwen3, batch, assistant_model=draft, output_attentions=True, **asked)


def test_transformers_own_class_runs_stock(qwen3):
    module = pytest.importorskip("transformers.models.muse_glimmer_assistant")
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8, "block_size": BLOCK}
    config = module.MuseGlimmerAssistantConfig(**sizes, mask_token_id=9, target_layer_ids=[0])
    drafting = {"assistant_model": module.MuseGlimmerAssistantModel(config).eval(), **ASKED}
    assert not like_plain(qwen3, {"input_ids": torch.tensor([[1, 2, 3]])}, drafting, 4, min_new_tokens=None)[0].rounds
    assert fallbacks("speculation") == {("unsupported", "speculation_type")}
