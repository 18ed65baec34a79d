"""A packed forward against separate ones."""

import copy
import functools

import family_models
import media
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from media import sample
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._models import tiny_model
from accel._models._building import transformers_release
from accel._models._families import FAMILIES
from accel._models._released import MODEL_TYPES
from accel.batching import pack
from helpers import assert_close, fallbacks, is_too_old_for, kernel_calls, slow_in_triton, wrap_forward

MIX = [[("text", 3), ("image", 4, 6), ("text", 5)], [("text", 1)], [("video", 2, 2, 4), ("text", 4)], [("text", 9)]]


def samples_of(mix):
    return [sample(*parts, seed=seed) for seed, parts in enumerate(mix)]


def build(model_type="qwen3_vl", attention="sdpa"):
    model = tiny_model.build(model_type)
    model.set_attn_implementation(attention)
    return model.train()


shared = functools.cache(build)


def run(model, *batches):
    """The logits end to end, and the summed loss with its gradients."""
    model.zero_grad()
    logits, total = [], 0
    for batch in batches:
        output = model(
            **{key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
        )
        if labelled := int((batch["labels"][:, 1:] != -100).sum()):
            (output.loss * labelled).backward()
            total += output.loss.item() * labelled
        logits.append(output.logits.detach().flatten(0, 1).float().cpu())
    gradients = [torch.zeros(p.shape) if p.grad is None else p.grad.float().cpu() for p in model.parameters()]
    towers = {"visual": [], "audio": [], "": []}
    for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
        towers[next(tower for tower in towers if tower in name)].append(gradient.flatten())
    found = {f"gradients {tower}": torch.cat(parts) for tower, parts in towers.items() if parts}
    return found | {"logits": torch.cat(logits), "loss": torch.tensor(float(total))}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_and_gradients_are_those_of_separate_runs(model_type):
    @settings(max_examples=10)
    @given(st.lists(media.vl_parts, min_size=1, max_size=3))
    @example(MIX)
    def check(mix):
        model, samples = shared(model_type), samples_of(mix)
        assert_close(run(model, pack(samples, model.config)), run(model, *map(media.for_stock, samples)), 1e-4)

    check()
    accel.patch_all(only=["packed_attention"], strict=True)
    check()


def test_with_eager_attention_the_patch_falls_back():
    model, samples = build(attention="eager"), samples_of(MIX)
    separate = run(model, *map(media.for_stock, samples))
    accel.patch_all(only=["packed_attention"], strict=True)
    assert_close(run(model, pack(samples, model.config)), separate, 1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_cache_or_a_mask_that_would_mix_the_samples_raises(attention):
    model = build(attention=attention)
    accel.patch_all(only=["packed_attention"], strict=True)
    batch = pack(samples_of(MIX), model.config)
    with pytest.raises(ValueError, match="with a cache, the packed sequences"):
        model(**batch | {"use_cache": True})
    with pytest.raises(ValueError, match="with an attention mask, the packed sequences"):
        model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))
    model(**pack(samples_of(MIX[:1]), model.config) | {"use_cache": True})


def test_omni():
    clip = (3, 4, 2, 2 / 1.97)
    mix = [
        [("text", 2), ("clip", clip, 130), ("text", 3)],
        [("audio", 145), ("text", 2), ("image", 2, 4), ("text", 2)],
        [("text", 6)],
    ]
    model, samples = media.thinker().train(), samples_of(mix)
    if transformers_release() < (5, 17):
        with pytest.raises(ValueError, match="sample 0 and sample 1 both have audio"):
            pack(samples, model.config)
        samples[1] = sample(("text", 4))
    separate = run(model, *(s | {"use_audio_in_video": True} for s in samples))
    assert_close(run(model, pack(samples, model.config)), separate, 1e-4)
    accel.patch_all(only=["packed_attention"], strict=True)
    with Shapes() as shapes:
        assert_close(run(model, batch := pack(samples, model.config)), separate, 1e-4)
    assert (batch["input_ids"].shape[1],) * 2 not in shapes.seen


class Shapes(TorchDispatchMode):
    """Notes the last two sizes of every result."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.add(tuple(getattr(result, "shape", ()))[-2:])
        return result


@pytest.mark.cuda_ci
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_one_attention_call_for_each_layer_and_no_square_mask(target, reentrant):
    dtype = torch.bfloat16 if target.backend == "cuda" else torch.float32  # FlashAttention has no fp32
    model, samples = build().to(target.device, dtype), samples_of(MIX)
    separate, batch = run(model, *map(media.for_stock, samples)), pack(samples, model.config)
    square, tolerance = (batch["input_ids"].shape[1],) * 2, 1e-4 if dtype == torch.float32 else 2e-2
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    masks = []
    wrap_forward(model.model.language_model.layers[0], lambda _, args, kwargs: masks.append(kwargs["attention_mask"]))
    assert_close(run(model, batch), separate, tolerance)
    assert masks[0].shape[-2:] == square

    accel.patch_all(only=["packed_attention"], strict=True)
    with kernel_calls(target.backend) as calls:
        assert_close(run(model, batch), separate, tolerance)
    assert masks[-1].bounds.dense is None
    assert torch.equal(masks[-1], masks[0]), "whoever does look sees stock's mask"
    if target.device == "cpu":  # which has no kernel, and attends to each sample in turn
        with Shapes() as shapes:
            run(model, batch)
        assert square not in shapes.seen
    elif not is_too_old_for("varlen_attention", target.device):
        assert calls == {"varlen_attention": 2 if reentrant is None else 4}


@pytest.mark.parametrize(
    "precision", [pytest.param("fp32", marks=slow_in_triton), "bf16", pytest.param("autocast", marks=slow_in_triton)]
)
def test_with_every_patch(target, precision):
    model = build().to(target.device, torch.bfloat16 if precision == "bf16" else torch.float32)
    samples = samples_of(MIX)
    accel.patch_all(strict=True)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "autocast"):
        separate = run(model, *map(media.for_stock, samples))
        assert_close(run(model, pack(samples, model.config)), separate, 1e-4 if precision == "fp32" else 3e-2)
    assert not fallbacks("packed_attention")


def test_several_packed_rows():
    model = shared()
    rows = [pack(samples_of([[("text", n)] for n in lengths]), model.config) for lengths in ([3, 5], [8], [1, 1, 6])]
    batch = {key: torch.cat([row[key] for row in rows], -2) for key in ("input_ids", "position_ids", "labels")}
    stock = run(model, batch | {"use_cache": False})
    accel.patch_all(only=["packed_attention"], strict=True)
    assert_close(run(model, batch | {"use_cache": False}), stock, 1e-4)


@pytest.mark.parametrize(
    ("change", "fallback"),
    [
        ("hook", ("hooked", "Qwen3VLTextAttention")),
        ("forward", ("hooked", "Qwen3VLTextAttention")),
        ("dropout", ("unsupported", "attention")),
        ("compiled", ("compiling", "Qwen3VLTextDecoderLayer")),
    ],
)
def test_attention_that_may_need_the_mask_gets_it(change, fallback):
    model = build()
    batch, layer = pack(samples_of(MIX), model.config), model.model.language_model.layers[1]
    if change == "hook":
        layer.self_attn.register_forward_pre_hook(
            lambda module, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}),
            with_kwargs=True,
        )
    elif change == "forward":
        layer.self_attn.forward = functools.partial(layer.self_attn.forward)
    elif change == "dropout":
        layer.self_attn.attention_dropout = 0.5
    else:
        layer.compile(backend=lambda graph, inputs: graph)
    with torch.compiler.set_stance("force_eager"):
        torch.manual_seed(0)
        stock = run(model, batch)
        accel.patch_all(only=["packed_attention"], strict=True)
        torch.manual_seed(0)
        assert_close(run(model, batch), stock, 0)
    assert fallbacks("packed_attention") == {fallback}


def test_padding_lists_and_flat_rows_are_read_and_the_samples_left_alone():
    config, samples = shared().config, samples_of(MIX)
    before, expected = copy.deepcopy(samples), pack(samples, config)
    torch.testing.assert_close(samples, before)
    fillers = {"input_ids": tiny_model.PAD, "attention_mask": 0, "labels": 5}
    other = [{key: value.tolist() for key, value in s.items()} for s in samples]
    other = [s | {key: [filler, *s[key][0], filler] for key, filler in fillers.items()} for s in other]
    torch.testing.assert_close(pack(other, config), expected)
    rows = [{key: list(value) for key, value in s.items()} for s in samples]
    torch.testing.assert_close(pack(rows, config), expected)
    assert "labels" not in pack([{"input_ids": [1, 2]}], config)


def test_omni_inputs_may_be_squeezed_but_not_missing():
    config, whole = media.thinker().config, sample(("clip", (1, 2, 2, 1.0), 130), ("image", 2, 2))
    squeezed = {key: value.squeeze(0) for key, value in whole.items()}
    torch.testing.assert_close(pack([squeezed], config), pack([whole], config))
    with pytest.raises(ValueError, match="sample 0 has 0 clips in input_features, but 1 in feature_attention_mask"):
        pack([whole | {"input_features": None}], config)
    with pytest.raises(ValueError, match="in sample 0, there are 1 videos, but video_second_per_grid has 0"):
        pack([whole | {"video_second_per_grid": None}], config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_grid_thw": [[1, 4, 4]]}, "sample 1 has 6 image placeholders, but its image_grid_thw makes 4"),
        ({"image_grid_thw": None}, "sample 1 has 6 image placeholders, but its image_grid_thw makes 0"),
        ({"video_grid_thw": [[2, 2, 2]]}, "sample 1 has 0 video placeholders, but its video_grid_thw makes 2"),
        ({"image_grid_thw": [[1, 2, 4], [1, 4, 4]]}, "sample 1 has 6 image placeholders, but its grid makes 2"),
        ({"pixel_values": None}, "sample 1 has 0 rows of pixel_values, but its image_grid_thw has 24 patches"),
        ({"labels": None}, "sample 1 has no labels"),
        ({"labels": [1, 2]}, "sample 1 has 8 input_ids, but 2 labels"),
        ({"input_ids": None}, "sample 1 has no input_ids"),
        ({"input_ids": [[1], [2]]}, "sample 1 must be one sequence"),
    ],
)
def test_a_bad_sample_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        pack([sample(("text", 2)), sample(("image", 4, 6)) | change], shared().config)


def test_what_cannot_be_packed_is_refused():
    config, one = shared().config, sample(("text", 2))
    with pytest.raises(ValueError, match="no samples"):
        pack([], config)
    with pytest.raises(ValueError, match="sample 0 has no tokens"):
        pack([{"input_ids": []}], config)
    with pytest.raises(TypeError, match="not a batch"):
        pack(one, config)
    with pytest.raises(TypeError, match="sample 0 is a Tensor: it must be the processor's output"):
        pack([one["input_ids"]], config)


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES if not family.batching])
def test_every_other_family_is_refused_by_name(model_type):
    with pytest.raises(ValueError, match=f"not {model_type}$"):
        pack([sample(("text", 2))], family_models.config(model_type))
