"""`use_mtp=True` on a checkpoint as it is released."""

import copy
import gc
import shutil
import weakref

import family_models
import pytest
import torch
from mtp_models import load, plain_head, release, samples, saved, states
from speculating import like_plain
from transformers import GenerationConfig

import accel
from accel._graph import graphs_for
from accel.patches.transformers.speculation import mtp, planning
from generation import cache_of, generate, passing
from helpers import assert_close, fallbacks, on_demand, slow_in_triton

MTP = {"use_mtp": True}
pytestmark = pytest.mark.skipif(not hasattr(GenerationConfig(), "use_mtp"), reason="this release has no use_mtp")


@pytest.fixture
def drafts(monkeypatch):
    """For each draft: the number of tokens that each row had made, and the logits of [rows, depths, vocabulary]."""
    found, logits = [], []

    class Watched(mtp.Mtp):
        made = 0

        def draft(self, news, count):
            self.made = self.made + torch.tensor([each.counts for each in news]).sum(0)
            logits.clear()
            result = super().draft(news, count)
            found.append((self.made.tolist(), torch.cat(logits, 1).cpu()))
            assert torch.equal(result.cpu(), found[-1][1].argmax(-1))
            return result

        def logits(self, result):
            logits.append(super().logits(result))
            return logits[-1]

    monkeypatch.setattr(planning, "Mtp", Watched)
    return found


@torch.no_grad()
def plain_draft(model, tensors, sample, answer, count):
    """The logits, from the whole sequence and no cache."""
    sample = sample | {"input_ids": torch.cat([sample["input_ids"], answer[None]], 1)}
    sample["mm_token_type_ids"] = torch.cat([sample["mm_token_type_ids"], answer[None] * 0], 1)
    hidden, positions = states(model, sample)
    hidden, ids, positions, logits = hidden[:-1], sample["input_ids"][0, 1:], positions[:, 1:], []
    for _ in range(count):
        output = plain_head(model, tensors, hidden, ids, positions)[-1:]
        logits.append(model.lm_head(output))
        hidden, ids = torch.cat([hidden, output]), torch.cat([ids, logits[-1].argmax(-1)])
        positions = torch.cat([positions, positions[:, -1:] + 1], 1)
    return torch.cat(logits)


def assert_plain_drafts(drafts, folder, parts, output, tensors=None):
    accel.unpatch_all()
    model, answers = load(folder), output.sequences[:, -len(output.logits) :].cpu()
    for made, logits in drafts:
        for row, sample in enumerate(parts):
            if made[row] < answers.shape[1]:
                answer = answers[row, : made[row]]
                expected = plain_draft(model, tensors or saved(folder), sample, answer, logits.shape[1])
                assert_close(logits[row], expected, 1e-4)


@slow_in_triton
@pytest.mark.parametrize(
    ("model_type", "stacked"), [("qwen3_5", False), ("qwen3_5_moe", False), on_demand("qwen3_5_moe", True)]
)
def test_drafts_with_images_and_video_in_a_padded_batch(released, drafts, target, model_type, stacked):
    """A random head is wrong, so it has to take its drafts back, and to catch up after a pause."""
    folder = released(model_type, stacked=stacked)
    model, batch = load(folder).to(target.device), family_models.batch(model_type, target.device)
    totals, output, _ = like_plain(model, batch, MTP, 12)
    assert totals.plain_rounds
    assert {logits.shape[1] for _, logits in drafts} == {2, 3}
    assert not fallbacks("speculation")
    assert_plain_drafts(drafts, folder, samples()[:2], output)


@slow_in_triton
def test_drafts_after_rounds_of_several_tokens(released, drafts, target):
    """The model is made to repeat one token, and the loop gets other drafts than the head's, which are watched."""
    model = load(released()).to(target.device)
    batch = family_models.batch("qwen3_5", target.device)

    def agreeing(draft):
        def choose(self, news, count):
            draft(self, news, count)
            # The first row's guesses are all right, and the second's only the first.
            return torch.tensor([[5] * count, [5] + [6] * (count - 1)], device=target.device)

        return choose

    with pytest.MonkeyPatch.context() as patch:
        kind = planning.Mtp
        patch.setattr(kind, "draft", agreeing(kind.draft))
        drafting = MTP | {"num_assistant_tokens": 2}
        _, output, _ = like_plain(model, batch, drafting, 20, sequence_bias=[[[5], 100.0]])
    if graphs_for(model.device.type):  # more steps were replayed than the model itself took
        assert accel.status().decoding.replayed_steps > len(drafts) + 1
        assert not fallbacks("decode_graph")
    assert [made for made, _ in drafts[:3]] == [[1, 1], [4, 3], [7, 5]]
    assert_plain_drafts(drafts, released(), samples()[:2], output)


def test_the_first_depth_is_stock_s(released, drafts, monkeypatch):
    model, inputs = load(released()), {name: t for name, t in samples()[0].items() if name != "labels"}
    stock, found = load(released()), []
    stock.config.text_config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    kind = pytest.importorskip("transformers.modeling_layers").MtpModel
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kw: found.append(forward(*args, **kw)) or found[-1])
    stock.generate(**inputs, **MTP, max_new_tokens=6, do_sample=False)
    accel.patch_all(strict=True)
    model.generate(**inputs, **MTP, max_new_tokens=6, do_sample=False)
    assert len(drafts) >= 2
    for (_, logits), (_, expected, _) in zip(drafts, found, strict=False):
        assert_close(logits[:, :1], expected, 1e-4)


def test_a_prompt_of_one_token(released, drafts):
    ids = torch.tensor([[7]])
    _, output, _ = like_plain(load(released()), {"input_ids": ids}, MTP, 5)
    assert drafts
    assert_plain_drafts(drafts, released(), [{"input_ids": ids, "mm_token_type_ids": ids * 0}], output)


def test_the_head_is_loaded_once_follows_the_model_and_goes_with_it(tmp_path):
    head = release(tmp_path / "a")
    accel.patch_all(strict=True)
    model, batch = load(tmp_path / "a"), {"input_ids": torch.tensor([[1, 2, 3]])}
    stock = copy.deepcopy(model)
    generate(model, batch, 3)
    assert model not in mtp._loaded
    with torch.inference_mode():
        generate(model, batch, 3, **MTP)
    first = mtp._loaded[model]
    shutil.rmtree(tmp_path / "a")
    generate(model, batch, 3, **MTP)
    assert mtp._loaded[model] is first
    for dtype in (torch.bfloat16, torch.float32):
        generate(model.to(dtype), batch, 3, **MTP)
        assert torch.equal(mtp._loaded[model].fc.weight, head["mtp.fc.weight"].to(dtype))
    assert list(model.state_dict()) == list(stock.state_dict())
    last = weakref.ref(mtp._loaded[model])
    del model
    gc.collect()
    assert last() is None


@pytest.mark.parametrize("lora", [None, on_demand("adapters"), on_demand("modules_to_save")])
def test_the_trained_head_drafts(released, drafts, tmp_path, lora):
    accel.patch_all(strict=True)
    model, sample = load(released()), samples()[0]
    inputs = {name: t for name, t in sample.items() if name != "labels"}
    generate(model, inputs, 3, **MTP)
    accel.speculation.train_mtp(model, weight=1)
    if lora:
        peft = pytest.importorskip("peft")
        whole = ["mtp"] if lora == "modules_to_save" else None
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=whole))
    model(**sample).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    drafts.clear()
    _, output, _ = like_plain(model.eval(), inputs, MTP, 4)
    accel.patch_all(strict=True)
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path)
    assert drafts
    assert not torch.equal(saved(tmp_path)["mtp.fc.weight"], saved(released())["mtp.fc.weight"])
    assert_plain_drafts(drafts, tmp_path, [sample], output)


@pytest.mark.parametrize(
    "change",
    [
        lambda _: {},
        lambda head: {name: t for name, t in head.items() if "q_norm" not in name},
        lambda head: head | {"mtp.fc.weight": head["mtp.fc.weight"].to(torch.int8)},
    ],
    ids=["none", "incomplete", "quantised"],
)
def test_a_model_without_a_usable_head_raises(tmp_path, change):
    release(tmp_path, change=change)
    accel.patch_all(strict=True)
    with pytest.raises(ValueError, match="needs an MTP head"):
        generate(load(tmp_path), {"input_ids": torch.tensor([[1, 2, 3]])}, 3, **MTP)


def test_another_family_runs_stock():
    accel.patch_all(strict=True)
    with pytest.raises(ValueError, match="num_mtp_layers"):
        generate(family_models.build("qwen3_vl"), {"input_ids": torch.tensor([[1, 2, 3]])}, 3, **MTP)
    assert fallbacks("speculation") == {("unsupported", "use_mtp")}


@pytest.mark.parametrize("new", [[], [7, 8, 9]], ids=["one token", "several"])
def test_a_second_turn_from_a_passed_cache(released, new):
    model = load(released())

    def two_turns(**options):
        first = generate(model, {"input_ids": torch.tensor([[1, 2, 3, 4]])}, 4, **options)
        ids = torch.tensor([first.sequences[0].tolist() + new])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return generate(model, inputs, 4, **passing(cache_of(first)), **options).sequences.tolist()

    plain = two_turns()
    accel.patch_all(strict=True)
    assert two_turns(**MTP) == plain
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cannot use the MTP head"):
        two_turns(**MTP)
