"""ms-swift's own functions, in the cases that its command line reaches only with a GPU, or only slowly."""

import importlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import accel
from accel._loss._factors import Factors
from accel._models import tiny_model
from accel._models._building import token_types
from accel._models.tiny_model import END, IMAGE, PAD, START, VIDEO
from helpers import assert_close, fallbacks, kernel_calls
from rigs import flash_attn
from shared_batches import saving

pytestmark = pytest.mark.on_demand
PROMPT = [1, START, *[IMAGE] * 6, END, 2, 3]
ROWS = [(PROMPT, [4, 5, 6, 7]), ([*PROMPT, 8, 9], [10]), (PROMPT, [11, 12]), ([*PROMPT, 8, 9], [13, 14, 15])]
SCORED = sum(len(answer) for _, answer in ROWS)


def swift(name):
    pytest.importorskip("swift")
    return importlib.import_module(f"swift.{name}")


@pytest.fixture
def head_rows(monkeypatch):
    rows, logits = [], Factors.logits
    monkeypatch.setattr(Factors, "logits", lambda self: rows.append(len(self.hidden)) or logits(self))
    return rows


def loaded(model_type="qwen3_vl", lora=None):
    """With the methods that ms-swift sets on the instances."""
    model = tiny_model.build(model_type).train()
    model.set_attn_implementation("sdpa")
    model.config.text_config.use_cache = False
    swift("model.models.qwen")._compat_qwen3_vl_mixed_data(model.model, None, is_moe="moe" in model_type)
    if hasattr(swift("model.patcher"), "patch_frozen_module"):  # since 4.6
        swift("model.patcher").patch_frozen_module(model.model.visual)
    if lora:
        tuners = swift("tuners")
        model = tuners.Swift.prepare_model(model, tuners.LoraConfig(target_modules=lora, init_lora_weights=False))
    return model


def batch_of(model, *, packed=False):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    ids = padded([prompt + answer for prompt, answer in ROWS], PAD)
    real, grids = ids != PAD, torch.tensor([[1, 4, 6]] * len(ROWS))
    inputs = {"input_ids": ids, **token_types(ids, IMAGE, VIDEO)}
    body = next(each for each in model.modules() if hasattr(each, "get_rope_index"))
    inputs["position_ids"], _ = body.get_rope_index(**inputs, image_grid_thw=grids, attention_mask=real)
    inputs["labels"] = padded([[-100] * len(prompt) + answer for prompt, answer in ROWS], -100)
    inputs["text_position_ids"] = real.cumsum(1) - 1
    if packed:
        inputs = {name: t[..., real].unsqueeze(-2) for name, t in inputs.items()}
        inputs["position_ids"] = torch.cat([inputs["text_position_ids"][None], inputs["position_ids"]])
    else:
        inputs["attention_mask"] = real.long()
    pixels = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    return inputs | {"pixel_values": pixels.repeat(len(ROWS), 1), "image_grid_thw": grids}


def trainer_of(kind, *, packed, **attributes):
    trainer = object.__new__(kind)
    vars(trainer).update(attributes, template=SimpleNamespace(padding_free=packed, sequence_parallel_size=1))
    return trainer


def with_gradients(model, results, loss):
    model.zero_grad()
    loss.backward()
    return results | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def dpo(model, *, packed=False, keep=True, moe=False):
    trainer = trainer_of(
        swift("rlhf_trainers.dpo_trainer").DPOTrainer,
        packed=packed,
        args=SimpleNamespace(use_logits_to_keep=keep, tuner_backend="peft", ld_alpha=0.5),
        aux_loss_enabled=moe,
        is_encoder_decoder=False,
        label_pad_token_id=-100,
        loss_type=["sigmoid"],
    )
    results = trainer.concatenated_forward(model, batch_of(model, packed=packed))
    margin = results["chosen_logps"] - 0.5 * results["rejected_logps"]
    return with_gradients(model, results, margin.sum() + results["nll_loss"] + results.get("aux_loss", 0))


def grpo(model, *, packed=False, keep=True):
    keys = ["use_cache", "logits_to_keep"] if keep else []
    kind = swift("rlhf_trainers.grpo_trainer").GRPOTrainer
    trainer = trainer_of(kind, packed=packed, temperature=0.7, model_kwarg_keys=keys)
    inputs = batch_of(model, packed=packed)
    labels = inputs.pop("labels")
    length = labels.shape[1] - len(PROMPT)
    mask, lengths, _ = swift("rlhf_trainers.utils").build_completion_mask_and_seq_lengths(
        labels, len(ROWS), padding_free=packed, encoded_batch=inputs, logits_to_keep=length
    )
    batch = SimpleNamespace(completion_mask=mask, seq_lengths=lengths, logits_to_keep=length)
    logprobs, entropy = trainer._get_per_token_logps_and_entropies_single(model, inputs, batch, compute_entropy=True)
    results = {"logprobs": logprobs[mask], "entropy": entropy[mask]}
    return with_gradients(model, results, logprobs[mask].sum() + entropy[mask].sum())


def compare(run, **options):
    """The kernels that ran."""
    expected = run()
    accel.patch_all(strict=True, **options)
    with kernel_calls("cpu") as calls:
        assert_close(run(), expected, 1e-4)
    return calls


each_method = pytest.mark.parametrize("method", [dpo, grpo])


@each_method
@pytest.mark.parametrize("keep", [True, False], ids=["logits_to_keep", "all"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "padding_free"])
def test_only_scored_rows_go_through_the_head(method, packed, keep, head_rows):
    calls = compare(partial(method, loaded(), packed=packed, keep=keep), fused_loss=True)
    assert calls["cross_entropy"]
    assert head_rows == [SCORED]


@each_method
def test_compact_and_lora_see_through_the_wrappers(method, head_rows):
    model = loaded(lora=["q_proj", "o_proj", "down_proj", "lm_head"])
    before = accel.status().compact
    calls = compare(partial(method, model), fused_loss=True, compact=True)
    assert all(calls[op] for op in ("cross_entropy", "lora_linear"))
    assert head_rows == [SCORED]
    after = accel.status().compact
    assert after.shared_patches - before.shared_patches == 3 * 24
    assert after.shared_tokens - before.shared_tokens == 3 * len(PROMPT) + 2
    assert not fallbacks("compact")


@each_method
def test_padding_free_rows_share_their_prompts(method, monkeypatch):
    model, packed = loaded(), batch_of

    def as_its_collator_gives_it(*args, **options):
        batch = packed(*args, **options)
        bounds = swift("utils").get_packed_seq_params(batch["text_position_ids"])
        return batch | bounds | {"position_ids": batch["position_ids"][1:]}

    monkeypatch.setitem(globals(), "batch_of", as_its_collator_gives_it)
    with flash_attn.as_the_implementation(model), saving() as saved:
        compare(partial(method, model, packed=True), fused_loss=True, compact=True)
    assert (saved.shared_tokens, saved.shared_patches) == (3 * len(PROMPT) + 2, 3 * 24)
    assert not fallbacks("compact")


def test_the_balancing_loss_is_kept(head_rows):
    compare(partial(dpo, loaded("qwen3_vl_moe"), moe=True), fused_loss=True, compact=True)
    assert head_rows == [SCORED]


@each_method
def test_embeddings_made_in_the_pre_hook(method, head_rows):
    """As for Qwen2.5-VL and Qwen3.5. Qwen3-VL's own template leaves the inputs as they are."""
    model, template = loaded(), object.__new__(swift("template.templates.qwen").Qwen2VLTemplate)
    vars(template).update(mode="train", processor=None)
    vars(model)["visual"] = model.model.visual
    model.register_forward_pre_hook(template.pre_forward_hook, with_kwargs=True)
    compare(partial(method, model), fused_loss=True, compact=True)
    assert head_rows == [SCORED]
    assert fallbacks("compact") == {("unsupported", "inputs_embeds")}


@each_method
def test_a_hooked_head_builds_its_logits(method, head_rows):
    model = loaded()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    compare(partial(method, model), fused_loss=True)
    assert head_rows == []
    assert fallbacks("token_logprobs") == {("hooked", "Linear")}


@each_method
def test_an_unknown_model_is_left_alone(method, head_rows):
    model = loaded()
    model.__class__ = type("Capped", (type(model),), {})
    compare(partial(method, model), fused_loss=True)
    assert head_rows == []
    assert ("unsupported", "Capped") in fallbacks("fused_loss")


@pytest.mark.parametrize(
    ("method", "module"), [(dpo, "rlhf_trainers.rlhf_mixin"), (grpo, "rlhf_trainers.grpo_trainer")]
)
def test_replaced_code_is_called(method, module, monkeypatch, head_rows):
    model, stock = loaded(), swift(module).selective_log_softmax
    accel.patch_all(fused_loss=True)
    before = method(model)
    monkeypatch.setattr(swift(module), "selective_log_softmax", lambda *args: 2 * stock(*args))
    name = "chosen_logps" if method is dpo else "logprobs"
    assert_close(method(model)[name], 2 * before[name])
    assert head_rows == [SCORED]


def test_generate_is_fast_unless_the_sequence_is_split(monkeypatch):
    model = loaded(lora=["q_proj"]).eval()

    def generate():
        return model.generate(**tiny_model.batch(), do_sample=False, max_new_tokens=4, use_cache=True)

    assert compare(generate)["decode_attention"]
    parallel = swift("sequence_parallel").sequence_parallel
    monkeypatch.setattr(parallel, "world_size", 2)
    monkeypatch.setattr(parallel, "pad_and_split_mm_tokens", lambda *both: both)
    with kernel_calls("cpu") as calls:
        generate()
    assert not calls["decode_attention"]
