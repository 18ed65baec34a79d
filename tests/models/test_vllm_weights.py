"""`vllm_weights` without vLLM, whose engine takes the result in tests/patches/vllm."""

import copy

import family_models
import pytest
import safetensors.torch
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import accel
from helpers import assert_close
from lora_models import adapted, peft


def weights(model):
    return dict(accel.vllm_weights(model))


def dense(tied=False):
    model = family_models.build("qwen3_vl")
    if tied:
        model.lm_head.weight = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    return model


def test_a_dense_model_gives_its_checkpoint_without_a_copy(tmp_path):
    model = dense()
    model.save_pretrained(tmp_path)
    found = weights(model)
    assert_close(found, safetensors.torch.load_file(tmp_path / "model.safetensors"), 0)
    assert found["lm_head.weight"].data_ptr() == model.lm_head.weight.data_ptr()
    assert not any(tensor.requires_grad for tensor in found.values())


@pytest.mark.parametrize("width", [48, 64, 128], ids=["oblong", "square gate and up", "square down"])
@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", family_models.OMNI])
def test_the_experts_compute_what_the_models_do(model_type, width):
    config = family_models.config(model_type)
    config.text_config.moe_intermediate_size, config.text_config.num_experts_per_tok = width, 1
    model = family_models.randomised(lambda: family_models.model_class(model_type)._from_config(config))
    (block,) = (module for name, module in model.named_modules() if name.endswith("layers.1.mlp"))
    found, x = weights(model), torch.randn(128, generator=torch.Generator().manual_seed(0))
    chosen = int((block.gate.weight @ x).argmax())
    if model_type == family_models.OMNI:
        prefix = f"thinker.model.layers.1.mlp.experts.{chosen}"
        gate, up, down = (found[f"{prefix}.{name}_proj.weight"].T for name in ("gate", "up", "down"))
    else:
        prefix = "model.language_model.layers.1.mlp.experts"
        (gate, up), down = found[f"{prefix}.gate_up_proj"][chosen].chunk(2, -1), found[f"{prefix}.down_proj"][chosen]
    result = block(x[None, None])
    assert_close(torch.nn.functional.silu(x @ gate) * (x @ up) @ down, result[0].flatten())
    assert all(tensor.is_contiguous() for tensor in found.values())


def test_omni_has_its_checkpoints_names_whole_or_as_a_thinker():
    thinker = family_models.build(family_models.OMNI)
    whole = torch.nn.ModuleDict({"thinker": thinker, "talker": torch.nn.Linear(1, 1)})
    names = weights(thinker).keys()
    assert weights(whole).keys() == names
    assert names >= {"thinker.model.norm.weight", "thinker.visual.pos_embed.weight", "thinker.audio_tower.proj1.bias"}
    assert {name.split(".")[1] for name in names} == {"model", "visual", "audio_tower", "lm_head"}


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"target_modules": ["qkv"], "lora_bias": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["merger", "lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5]},
    ],
    ids=lambda options: list(options)[-1],
)
def test_adapters_are_merged_into_copies(options):
    model = adapted(dense(), **options)
    for parameter in model.parameters():
        parameter.data += 0.01 * parameter.requires_grad
    before = copy.deepcopy(model)
    found = weights(model)
    assert_close(model.state_dict(), before.state_dict(), 0)
    assert_close(weights(model), found, 0)
    assert_close(found, before.merge_and_unload().state_dict(), 0)
    with model.disable_adapter():
        assert_close(weights(model), dense().state_dict(), 0)


def test_only_the_active_adapter_counts_and_only_once():
    model = adapted(adapted(dense()), "other")
    model.set_adapter("other")
    expected = adapted(dense(), "other").merge_and_unload().state_dict()
    assert_close(weights(model), expected, 0)
    model.merge_adapter()
    assert_close(weights(model), expected, 0)
    with model.disable_adapter():
        assert_close(weights(model), dense().state_dict())


def test_wrappers_leave_no_trace_in_the_names():
    model = dense()
    layers = model.model.language_model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    assert_close(weights(torch.compile(model, backend="eager")), dense().state_dict(), 0)


class Forwarding(torch.nn.Module):
    """A trainer's own wrapper."""

    def __init__(self, inner, name="model"):
        super().__init__()
        setattr(self, name, inner)

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(next(self.children()), name)


def mixed(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), mixed=True)


@pytest.mark.parametrize(
    "wrap",
    [Forwarding, lambda model: Forwarding(Forwarding(model, "module")), torch.nn.DataParallel, torch.nn.Sequential],
)
@pytest.mark.parametrize("tied", [False, True])
def test_any_wrapper_around_the_model(wrap, tied):
    assert_close(weights(wrap(dense(tied))), weights(dense(tied)), 0)


@pytest.mark.parametrize("make", [mixed, lambda model: adapted(model).base_model])
def test_pefts_other_wrappers(make):
    model = make(dense())
    assert_close(weights(model), copy.deepcopy(model).merge_and_unload().state_dict(), 0)


def test_a_tied_model_whose_parts_are_wrapped():
    model = dense(tied=True)
    model.model = torch.nn.DataParallel(model.model)
    assert_close(weights(model), weights(dense(tied=True)), 0)


def test_what_is_shared_comes_under_each_name():
    model = dense()
    layers, norm = model.model.language_model.layers, model.model.visual.merger.norm
    layers[1], norm.bias = layers[0], norm.weight
    layers[0].mlp.up_proj = layers[0].mlp.gate_proj
    assert_close(weights(model), model.state_dict(), 0)


def test_random_numbers_and_the_config_are_left_alone():
    model = dense()
    model.config.seen_for_the_first_time = True
    state, config = torch.get_rng_state(), model.config.to_dict()
    weights(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.config.to_dict() == config


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("model.visual", Forwarding, "lacks model.visual.patch_embed.* and has model.visual.model.patch_embed"),
        ("lm_head", lambda head: Forwarding(head, "base_layer"), "lacks lm_head.weight"),
        ("model.visual", lambda tower: None, "lacks model.visual"),
        ("model.language_model.layers", lambda layers: layers[:1], "lacks model.language_model.layers.1."),
        ("lm_head", lambda head: torch.nn.Linear(128, len(head.weight)), "has lm_head.bias"),
        ("lm_head", lambda head: torch.nn.Linear(128, 1, bias=False), r"lm_head.weight of the shape \[1, 128\]"),
    ],
)
def test_a_model_that_is_not_its_checkpoint_is_refused_before_the_first_tensor(path, change, message):
    model, (parent, _, name) = dense(), path.rpartition(".")
    setattr(model.get_submodule(parent), name, change(model.get_submodule(path)))
    with pytest.raises(ValueError, match=message):
        accel.vllm_weights(model)


def test_a_tied_head_is_left_out_and_cannot_be_adapted_alone():
    assert dense().state_dict().keys() - weights(adapted(dense(tied=True))).keys() == {"lm_head.weight"}
    for options in ({"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}):
        with pytest.raises(ValueError, match="ties the LM head to the embedding, but an adapter or training"):
            accel.vllm_weights(adapted(dense(tied=True), **options))


def test_the_config_says_whether_the_head_is_tied_as_it_does_to_vllm():
    shared = dense()
    shared.lm_head.weight = shared.get_input_embeddings().weight
    assert "lm_head.weight" in weights(shared)
    apart = dense(tied=True)
    apart.lm_head.weight = torch.nn.Parameter(apart.lm_head.weight.clone())  # as `to_empty` leaves it
    assert "lm_head.weight" not in weights(apart)
    apart.lm_head.weight.data += 1
    with pytest.raises(ValueError, match="made them differ"):
        accel.vllm_weights(apart)


def test_a_value_head_is_left_out():
    model = dense()
    model.v_head = torch.nn.Linear(128, 1)
    assert_close(weights(model), dense().state_dict(), 0)


def parametrized():
    model = dense()
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


def prompt_tuned():
    sizes = {"num_virtual_tokens": 2, "token_dim": 128, "num_layers": 2, "num_attention_heads": 4}
    return peft.get_peft_model(dense(), peft.PromptTuningConfig(task_type="CAUSAL_LM", **sizes))


def quantised():
    model = dense()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dense().state_dict(), TypeError, "takes a model, not a OrderedDict"),
        (lambda: dense().model, ValueError, "supports Qwen3VLForConditionalGeneration, .* but got Qwen3VLModel"),
        (lambda: family_models.build("llama"), ValueError, "but got LlamaForCausalLM"),
        (lambda: torch.nn.ModuleList([dense(), dense()]), ValueError, "holds 2 models"),
        (lambda: dense().to("meta"), ValueError, "has no values"),
        (quantised, ValueError, "lm_head is quantised"),
        (
            lambda: peft.get_peft_model(dense(), peft.LoHaConfig(target_modules=["q_proj"])),
            ValueError,
            "cannot be merged",
        ),
        (prompt_tuned, ValueError, "cannot be merged"),
        (lambda: adapted(dense(), target_modules=["q_proj"], lora_bias=True), ValueError, "q_proj has an adapter with"),
        (parametrized, ValueError, "lm_head is parametrized"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_the_first_tensor(make, error, message):
    with pytest.raises(error, match=message):
        accel.vllm_weights(make())
