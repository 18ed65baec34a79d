"""On the real processor's output, and in a real Trainer."""

import functools
import json
import pickle
import socket

import media
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from media import sample
from torch.utils.data import DataLoader, IterableDataset

import accel
from accel._models import tiny_inputs, tiny_model
from accel._models._building import new_config
from accel.batching import Collator, TokenBudgetSampler, _collator, pack, position_ids
from helpers import TESTS, assert_close, finish, start_python


@functools.cache
def processor():
    pytest.importorskip("torchvision")
    return tiny_inputs.byte_level_processor(patch_size=4)


@functools.cache
def config(omni=False):
    return media.thinker().config if omni else new_config(tiny_model.describe())


def chat(*turns, medium=None):
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": [{"type": "text", "text": text}]}
        for index, text in enumerate(turns)
    ]
    messages[0]["content"][:0] = [{"type": medium}] if medium else []
    pixels = torch.randint(256, (4, 3, 16, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    metadata = [{"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}]
    inputs = {
        None: {},
        "image": {"images": [pixels[0]]},
        "video": {"videos": [pixels], "video_metadata": metadata, "do_sample_frames": False},
    }
    text = processor().apply_chat_template(messages, tokenize=False)
    return dict(processor()(text=[text], **inputs[medium], return_tensors="pt"))


def labelled(batch):
    keep = batch["labels"] != -100
    assert torch.equal(batch["labels"][keep], batch["input_ids"][keep]), "unshifted"
    return processor().decode(batch["labels"][keep])


def test_labels():
    samples = [chat("What?", "A cat.", "assistant", "\nYes", medium="image"), chat("And?", "It ran.", medium="video")]
    collate = pickle.loads(pickle.dumps(Collator(config(), processor())))
    assert labelled(collate(samples)) == "A cat.<|im_end|>\nYes<|im_end|>It ran.<|im_end|>"
    everything = labelled(Collator(config(), processor().tokenizer, answers_only=False)(samples))
    assert "What?" in everything
    assert "_pad|>" not in everything
    own = [sample(("text", 4)), sample(("image", 2, 2), ("text", 3))]
    torch.testing.assert_close(collate(own), pack(own, config()))


def test_the_ends_of_turns_are_not_searched_from_the_start_for_each_answer(monkeypatch):
    comparisons, places = [], _collator._places

    class Counted(int):
        def __gt__(self, other):
            comparisons.append(other)
            return int(self) > other

        def __lt__(self, other):
            comparisons.append(other)
            return int(self) < other

    monkeypatch.setattr(_collator, "_places", lambda *args: list(map(Counted, places(*args))))
    assert labelled(Collator(config(), processor())([chat(*["Q", "A"] * 200)])) == "A<|im_end|>" * 200
    assert 200 <= len(comparisons) <= 200 * 20  # a scan makes 40,000


def test_fixed_length_rows_give_the_packed_loss():
    model, samples = (
        tiny_model.build(),
        [chat("a", "bc", medium="video"), chat("d", "e"), chat("f", "g", medium="image")],
    )
    rows = Collator(config(), processor(), max_length=100, fixed_length=True)(samples)
    assert rows["input_ids"].shape == rows["labels"].shape == rows["attention_mask"].shape == (3, 100)
    assert labelled(rows) == "bc<|im_end|>e<|im_end|>g<|im_end|>"
    assert torch.equal(rows["position_ids"], position_ids(config(), rows))
    assert_close(model(**rows).loss, model(**Collator(config(), processor())(samples)).loss)


@pytest.mark.parametrize("omni", [False, True], ids=["VL", "Omni"])
@given(st.data())
def test_truncation_keeps_each_medium_whole_or_not_at_all(omni, data):
    parts = [("text", 1), *data.draw(media.sound_parts if omni else media.vl_parts)]
    whole = sample(*parts)
    length = data.draw(st.integers(1, whole["input_ids"].shape[1]))
    batch = Collator(config(omni), processor(), max_length=length)([whole])

    ends = [sample(*parts[:count])["input_ids"].shape[1] for count in range(1, len(parts) + 1)]
    kept = sum(end <= length for end in ends)
    # Of the part that is cut, there stays any text, and the timestamp before a video.
    stays = {"text": length, "video": 2}.get(parts[kept][0], 0) if kept < len(parts) else 0
    assert torch.equal(batch["input_ids"], whole["input_ids"][:, : min(length, ends[kept - 1] + stays)])
    expected = sample(*parts[:kept])
    assert batch.keys() - {"position_ids", "use_cache"} == expected.keys() - {"attention_mask"}
    for key in {"pixel_values", "pixel_values_videos", "input_features"} & expected.keys():
        assert torch.equal(batch[key], whole[key][: len(expected[key])])
    assert torch.equal(batch["position_ids"][1:], position_ids(config(omni), batch))


def test_what_would_teach_nothing_is_reported(caplog):
    with pytest.raises(ValueError, match="sample 1 has no answer"):
        Collator(config(), processor())([chat("a", "b"), chat("c")])
    with pytest.raises(ValueError, match="sample 0 starts with an image"):
        Collator(config(), processor(), max_length=4)([sample(("image", 4, 4))])
    with pytest.raises(ValueError, match="needs a max_length"):
        Collator(config(), processor(), fixed_length=True)
    with pytest.raises(ValueError, match="positive integer, not 0"):
        Collator(config(), processor(), max_length=0)
    Collator(config(), processor(), max_length=8)([chat("a long question", "b")])
    assert "max_length=8 leaves some samples with no label" in caplog.text


def test_trainer_makes_the_same_updates_from_packed_and_padded_batches(tmp_path):
    pytest.importorskip("accelerate")
    samples = [chat("q" * n, "a" * (7 - n), medium=[None, "image", "video"][n % 3]) for n in range(1, 7)]
    lengths = [s["input_ids"].shape[1] for s in samples]

    def train(with_sampler, **options):
        seen, model = [], tiny_model.build()
        model.set_attn_implementation("sdpa")
        model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(labelled(kwargs)), with_kwargs=True)

        class BudgetTrainer(transformers.Trainer):
            def get_train_dataloader(self):
                sampler = TokenBudgetSampler(lengths, 200, ranks=self.args.world_size)
                loader = DataLoader(self.train_dataset, batch_sampler=sampler, collate_fn=self.data_collator)
                return self.accelerator.prepare(loader)

        settings = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": [], "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, per_device_train_batch_size=3, disable_tqdm=True, **settings
        )
        kind, collator = (
            BudgetTrainer if with_sampler else transformers.Trainer,
            Collator(config(), processor(), **options),
        )
        trainer = kind(model, arguments, collator, train_dataset=samples)
        trainer.train()
        assert sorted("".join(seen).split("<|im_end|>")[:-1]) == sorted(["a" * n for n in range(1, 7)] * 2)
        evaluated = trainer.evaluate(samples)["eval_loss"]
        return {"loss": torch.tensor(evaluated), "head": model.lm_head.weight - tiny_model.build().lm_head.weight}

    stock = [train(with_sampler, max_length=max(lengths), fixed_length=True) for with_sampler in (False, True)]
    accel.patch_all(strict=True)
    for with_sampler in (False, True):
        assert_close(train(with_sampler), stock[with_sampler], 1e-4)


@pytest.mark.parametrize("options", [{}, {"max_length": 16, "fixed_length": True}], ids=["packed", "rows"])
def test_a_streamed_batch_arrives_whole_or_is_refused(tmp_path, options):
    pytest.importorskip("accelerate")
    samples, collate = [sample(("image", 4, 6), ("text", 3))], Collator(config(), processor(), **options)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples)

    def first_batch(**settings):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True, **settings)
        trainer = transformers.Trainer(tiny_model.build(), arguments, collate, train_dataset=Stream())
        return next(iter(trainer.get_train_dataloader()))

    with pytest.raises(ValueError, match="Pass dispatch_batches=False"):
        first_batch()
    torch.testing.assert_close(first_batch(accelerator_config={"dispatch_batches": False}), collate(samples))


_ON_A_RANK = """
    import json, re, sys, pathlib, transformers, media
    from torch.utils.data import DataLoader
    from accel._models import tiny_inputs, tiny_model
    from accel.batching import Collator, TokenBudgetSampler

    exec(re.search(r"(?s)class SetEpoch.*?(?=\\n\\n\\nargs)", pathlib.Path({page!r}).read_text())[0])
    lengths = list(range(2, 14))
    samples = [media.sample(("text", n)) for n in lengths]

    def train(checkpoint=None):
        model, seen = tiny_model.build(), []
        model.model.visual.requires_grad_(False)
        model.register_forward_pre_hook(lambda _, a, k: seen.append(k["position_ids"][0, 0].tolist()), with_kwargs=True)
        args = transformers.TrainingArguments(
            {folder!r}, num_train_epochs=2, save_steps=4, use_cpu=True, ddp_backend="gloo", report_to=[]
        )
        collator = Collator(model.config, tiny_inputs.byte_level_processor())
        trainer = BudgetTrainer(model, args, collator, train_dataset=samples)
        trainer.sampler = TokenBudgetSampler(lengths, 16, ranks=args.world_size)
        trainer.train(checkpoint)
        return [[n + 1 for n, after in zip(row, [*row[1:], 0]) if not after] for row in seen]

    whole = train()
    print(json.dumps([whole, train({folder!r} + "/checkpoint-4")]))
"""


@pytest.mark.on_demand
def test_the_documented_trainer_on_two_ranks_and_after_resuming(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    code = _ON_A_RANK.format(page=str(TESTS.parent / "docs/guides/packing.md"), folder=str(tmp_path))
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": 2}
    ranks = [start_python(code, RANK=rank, LOCAL_RANK=rank, LOCAL_WORLD_SIZE=2, **group) for rank in range(2)]
    for rank, (out, _) in enumerate(list(map(finish, ranks))):
        whole, resumed = json.loads(out.splitlines()[-1])
        sampler, expected = TokenBudgetSampler(range(2, 14), 16, ranks=2, rank=rank), []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            expected += [[index + 2 for index in batch] for batch in sampler]
        assert len(sampler) == 3, "so that step 4 is within the second epoch"
        assert (whole, resumed) == (expected, expected[4:])
