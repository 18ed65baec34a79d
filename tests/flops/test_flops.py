import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.data_loader import DataLoaderShard
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel import flops
from accel._models import tiny_model
from accel._models._building import new_model, transformers_release
from accel._models._families import BY_TYPE, FAMILIES
from accel._models._released import MODEL_TYPES, RELEASED
from accel.flops import _batch, _callback, _ranks
from helpers import finish, start_python

IMAGES = [[1, 16, 32], [1, 32, 32], [1, 32, 64]]


def counted_by_pytorch(model, batch, backward):
    with FlopCounterMode(display=False) as counter:
        logits = model(**batch, use_cache=False).logits
        if backward:
            logits.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"backward": False}, {"frozen_vision": True}, {"frozen_vision": True, "frozen_text": True}],
    ids=["training", "forward", "frozen tower", "all frozen"],
)
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it runs every expert on every token")
def test_equals_pytorchs_counter_once_its_text_attention_is_halved(model_type, options):
    model, batch = tiny_model.build(model_type), tiny_model.batch()
    model.config.text_config._experts_implementation = "eager"  # the counter does not see grouped_mm
    model.requires_grad_(not options.get("frozen_text")).get_input_embeddings().requires_grad_()
    model.model.visual.requires_grad_(not options.get("frozen_vision"))
    backward, (rows, length) = options.get("backward", True), batch["input_ids"].shape
    text_attention = (3 if backward else 1) * 2 * rows * 4 * length**2 * 4 * 128  # 2 layers, 4 heads

    ours = flops.count(model.config, [length] * rows, batch["image_grid_thw"], batch["video_grid_thw"], **options)
    assert ours.text_attention == text_attention // 2
    assert ours.total == pytest.approx(counted_by_pytorch(model, batch, backward) - text_attention // 2, rel=1e-4)


TEXT = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
EAGER = {"attn_implementation": "eager"}


def thinker():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    audio = {"num_mel_bins": 21, "d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 40, "output_dim": 32}
    config = transformers.Qwen3OmniMoeThinkerConfig(
        text_config=TEXT | MOE | {"head_dim": 128, "rope_scaling": rope},
        vision_config=tiny_model.describe()["vision_config"] | {"out_hidden_size": 32},
        audio_config=audio | {"encoder_layers": 2, "downsample_hidden_size": 6, "n_window": 50, "n_window_infer": 200},
        image_token_id=1,
        audio_token_id=2,
    )
    model = transformers.Qwen3OmniMoeThinkerForConditionalGeneration._from_config(config, **EAGER)
    model.config.text_config._experts_implementation = "eager"
    return model


def heard_and_seen(clips):
    ids = [0, *[1] * 6, *[2] * sum(frames // 100 * 13 + -(-(frames % 100) // 8) for frames in clips), 3]
    return {
        "input_ids": torch.tensor([ids]),
        "position_ids": torch.arange(len(ids)).expand(3, 1, -1),
        "pixel_values": torch.randn(24, 96),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
        "input_features": torch.randn(len(clips), 21, max(clips)),
        "feature_attention_mask": (torch.arange(max(clips)) < torch.tensor(clips)[:, None]).long(),
    }


@pytest.mark.parametrize("clips", [[37], [300, 100]], ids=str)
@pytest.mark.parametrize("options", [{}, {"backward": False}, {"frozen_audio": True}], ids=str)
def test_omnis_thinker_equals_pytorchs_counter(clips, options):
    if len(clips) > 1 and transformers_release() < (5, 0):
        pytest.skip("this release's eager audio attention ignores the windows")
    model, batch = thinker(), heard_and_seen(clips)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not ("audio_tower" in name and "frozen_audio" in options))
    sizes = {"seq_lens": batch["input_ids"].shape[1:], "image_grid_thw": [[1, 4, 6]], "audio_lengths": clips}
    ours = flops.count(model.config, **sizes, **options)
    counted = counted_by_pytorch(model, batch, options.get("backward", True))
    # The rotary angles are a matmul too, for three axes and 64 frequencies.
    assert counted - ours.total - ours.text_attention in (0, 2 * 3 * 64 * batch["input_ids"].numel())
    whole = {"model_type": "qwen3_omni_moe", "thinker_config": model.config.to_dict()}
    assert flops.count(whole, **sizes, **options) == ours


def test_the_padding_of_a_clips_last_chunk_is_not_work():
    config = thinker().config
    whole, first, rest = (flops.count(config, [], audio_lengths=[frames]) for frames in (237, 200, 37))
    assert whole.total == first.total + rest.total


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES if family.flops and not family.vision])
def test_text_models_equal_pytorchs_counter(model_type):
    config = transformers.AutoConfig.for_model(model_type, **TEXT, **(MOE if BY_TYPE[model_type].moe else {}))
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    model.config._experts_implementation = "eager"
    ours, counted = flops.count(config, [9, 9]), counted_by_pytorch(model, {"input_ids": torch.ones(2, 9).long()}, True)
    assert ours.total + ours.text_attention == pytest.approx(counted, rel=2e-4)


def test_the_head_counts_for_the_labelled_rows():
    every, some = (flops.count(RELEASED["Qwen3-VL-8B"], [4096], labelled_tokens=n) for n in (None, torch.tensor(1024)))
    assert some == dataclasses.replace(every, lm_head=3 * 2 * 1024 * 4096 * 151936)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (RELEASED["Qwen3-VL-2B"], {"labelled_tokens": 9}, "labelled_tokens is 9, but must be from 0 to 8"),
        (RELEASED["Qwen3-VL-2B"], {"labelled_tokens": [1, 2]}, "one integer for the whole batch"),
        (RELEASED["Qwen3-VL-2B"], {"audio_lengths": [100]}, "takes no audio"),
        (TEXT | {"model_type": "llama"}, {"image_grid_thw": IMAGES}, "takes no images"),
        (TEXT | {"model_type": "qwen2", "use_sliding_window": True}, {}, "sliding-window"),
    ],
)
def test_what_a_model_cannot_have_done_is_refused(config, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flops.count(config, [8], **options)


@pytest.mark.parametrize(
    ("name", "lengths", "grids", "expected"),
    [  # PyTorch's counter on the whole model, with the text attention halved
        ("Qwen3-VL-2B", [512, 1024, 2048], {"image_grid_thw": IMAGES}, 47571863076864),
        ("Qwen3-VL-2B", [4096], {"video_grid_thw": [[8, 32, 32]]}, 66660039917568),
        ("Qwen3-VL-8B", [512, 1024, 2048], {"image_grid_thw": IMAGES}, 179397105549312),
        ("Qwen3-VL-8B", [32768], {}, 2437926516424704),
        ("Qwen3-VL-4B", [512, 1024, 2048], {"image_grid_thw": IMAGES}, pytest.approx(100.09e12, rel=1e-4)),
        ("Qwen3-VL-32B", [512, 1024, 2048], {"image_grid_thw": IMAGES}, pytest.approx(716.97e12, rel=1e-4)),
        ("Qwen3-VL-30B-A3B", [512, 1024, 2048], {"image_grid_thw": IMAGES}, pytest.approx(83.48e12, rel=1e-4)),
    ],
)
def test_released_models(name, lengths, grids, expected):
    assert flops.count(RELEASED[name], lengths, **grids).total == expected


@pytest.mark.parametrize(
    ("name", "parameters"),
    list(zip(RELEASED, [2127532032, 4437815808, 8767123696, 33357390064, 31070754032, 235670022896], strict=True)),
)
def test_the_released_sizes_add_up_to_the_checkpoints(name, parameters):
    with torch.device("meta"):
        model = new_model(RELEASED[name])
    assert sum(p.numel() for p in model.parameters()) == parameters
    saved = json.loads(model.config.to_json_string())
    assert flops.count(saved, [99], IMAGES) == flops.count(model.config, torch.tensor([99]), torch.tensor(IMAGES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((RELEASED["Qwen3-VL-2B"]["text_config"], [1]), "whole config"),
        (({"model_type": "qwen3_vl"}, [1]), "has no text_config"),
        ((RELEASED["Qwen3-VL-2B"], 4096), "seq_lens must be a list of integers"),
        ((RELEASED["Qwen3-VL-2B"], [1.5]), "seq_lens must be a list of integers"),
        ((RELEASED["Qwen3-VL-2B"], [-1]), "negative"),
        ((RELEASED["Qwen3-VL-2B"], [1], [1, 4, 4]), "each row of image_grid_thw"),
        ((RELEASED["Qwen3-VL-2B"], [1], None, [[4, 4]]), "each row of video_grid_thw"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flops.count(*arguments)


def test_peaks_are_by_whole_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA H20", "Ascend910B4"]
    assert [flops.peak_tflops(name) for name in names] == [989, 756, 312, 148, 245.76]
    for unknown in ["cpu", "NVIDIA RTX A4000", "NVIDIA H200 NVL", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "Ascend910B"]:
        with pytest.raises(ValueError, match="pass peak_tflops="):
            flops.peak_tflops(unknown)


@pytest.mark.rig("ascend")
def test_the_peak_of_a_device(monkeypatch):
    with pytest.raises(ValueError, match="stand-in"):
        flops.peak_tflops(torch.device("npu:0"))
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device: "Ascend910B3")
    assert flops.peak_tflops(torch.device("npu:0")) == 294.91


def test_mfu():
    assert flops.mfu(400e12, 2, peak_tflops=100, devices=8) == 0.25
    with pytest.raises(ValueError, match="seconds must be positive"):
        flops.mfu(1, 0, peak_tflops=1)


def train(folder, callback, extra=(), model=None, batch=None, prepare=lambda trainer: None):
    """Four steps of two batches each, with a log and an evaluation after every second one."""
    batch = batch or tiny_model.batch()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        gradient_accumulation_steps=2,
        per_device_train_batch_size=1,
        logging_steps=2,
        eval_strategy="steps",
        save_strategy="no",
        remove_unused_columns=False,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model or tiny_model.build(),
        arguments,
        data_collator=lambda _: {"labels": batch["input_ids"]} | batch,
        train_dataset=[{}] * 16,
        eval_dataset=[{}],
        callbacks=[*extra, callback],
    )
    prepare(trainer)
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert not trainer.model._forward_hooks
    assert trainer.callback_handler.callbacks == callbacks
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def timed_training(folder, **subject):
    """By a clock on which a step takes a second and an evaluation an hour."""
    clock = SimpleNamespace(now=0.0)

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.now += 1

        def on_prediction_step(self, *args, **kwargs):
            clock.now += 3600

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_callback, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        logs = train(folder, flops.MFUCallback(peak_tflops=0.001), [Tick()], **subject)
    return [(entry["tokens_per_second"], entry["mfu"]) for entry in logs]


def expected_mfu(**options):
    work = flops.count(tiny_model.describe(), [18, 13], [[1, 4, 6], [1, 4, 2]], [[2, 2, 4]], **options)
    return pytest.approx(2 * work.total / 1e9)


def test_the_callback_counts_neither_padding_nor_evaluation(tmp_path):
    assert timed_training(tmp_path) == [(2 * (18 + 13), expected_mfu())] * 2


@pytest.mark.parametrize(("fused_loss", "rows"), [(False, 18 + 13), (True, 2 * 3)])
def test_the_callback_credits_the_head_with_the_rows_that_it_computed(tmp_path, fused_loss, rows):
    accel.patch_all(fused_loss=fused_loss)
    batch = tiny_model.batch()
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(18) < 15, -100)
    assert timed_training(tmp_path, batch=batch) == [(2 * (18 + 13), expected_mfu(labelled_tokens=rows))] * 2


def test_the_callback_credits_token_logprobs_with_its_labelled_rows(tmp_path, monkeypatch):
    def compute_loss(trainer, model, inputs, return_outputs=False, **_):
        loss = -accel.token_logprobs(model, **inputs, entropy=True).logprobs.mean()
        return (loss, {}) if return_outputs else loss

    monkeypatch.setattr(transformers.Trainer, "compute_loss", compute_loss)
    batch = tiny_model.batch()
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(18) < 15, -100)
    assert timed_training(tmp_path, batch=batch) == [(2 * (18 + 13), expected_mfu(labelled_tokens=2 * 3))] * 2


def test_the_callback_says_how_many_tokens_compact_shared(tmp_path):
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])}
    assert not any("shared_tokens" in entry for entry in train(tmp_path, flops.MFUCallback(peak_tflops=1), batch=batch))
    accel.patch_all(compact=True)
    logs = train(tmp_path, flops.MFUCallback(peak_tflops=1), batch=batch)
    assert [entry["shared_tokens"] for entry in logs] == [pytest.approx(3 / 8)] * 2


def test_the_callback_counts_audio(tmp_path):
    model, batch = thinker(), heard_and_seen([137, 20])
    length = batch["input_ids"].shape[1]
    work = flops.count(model.config, [length], [[1, 4, 6]], audio_lengths=[137, 20])
    assert timed_training(tmp_path, model=model, batch=batch) == [(2 * length, pytest.approx(2 * work.total / 1e9))] * 2


@pytest.mark.on_demand
def test_the_callback_sums_over_ranks(tmp_path):
    code = f"""
        import json, os, runpy, torch
        store, rank = "file://{tmp_path}/store", int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
        print(json.dumps(runpy.run_path({__file__!r})["timed_training"]({str(tmp_path)!r})))
    """
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start_python(code, RANK=rank, LOCAL_RANK=rank, **common) for rank in (0, 1)]
    for out, _ in list(map(finish, ranks)):
        assert json.loads(out.splitlines()[-1]) == [[4 * (18 + 13), expected_mfu()]] * 2


def test_the_callback_asks_for_an_unknown_peak(tmp_path):
    with pytest.raises(ValueError, match="peak of cpu is not known"):
        train(tmp_path, flops.MFUCallback())


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1]]).expand(4, 1, 5)}, [3, 2]),
        ({"position_ids": torch.tensor([[0, 0, 1, 2, 3]])}, [1, 4]),
        ({"position_ids": torch.tensor([[0, 1, 1, 1, 3]]).expand(3, 1, 5)}, [5]),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 5])}, [4, 1]),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2, 0]])}, [2, 2]),
        ({}, [5]),
    ],
)
def test_packed_samples_are_told_apart(inputs, expected):
    assert _batch.extent(noted(torch.zeros(1, 5), **inputs)) == (sum(expected), sum(n * n for n in expected))


def noted(ids, **inputs):
    return _batch.noted((ids,), inputs, None)


def test_only_flash_attention_splits_a_row_beside_a_mask_of_ones():
    batch = noted(torch.zeros(1, 5), attention_mask=torch.ones(1, 5), position_ids=torch.tensor([[0, 1, 2, 0, 1]]))
    assert [_batch.extent(batch, is_flash) for is_flash in (False, True)] == [(5, 25), (5, 9 + 4)]


SAMPLES = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2, 2, 0, 0])  # 0 is padding
BLOCKS = ((SAMPLES[:, None] == SAMPLES) & (SAMPLES > 0)).tril()[None, None]


def in_one_sample(row, head, query, key):
    return (key <= query) & (SAMPLES[query] == SAMPLES[key]) & (SAMPLES[key] > 0)


MASKS = {
    "boolean": lambda: BLOCKS,
    "minus infinity": lambda: BLOCKS.float().log(),
    "a large number": lambda: (~BLOCKS * -1e4).bfloat16(),
    "for each head": lambda: BLOCKS.expand(1, 4, -1, -1),
    "padding sees itself": lambda: BLOCKS | torch.eye(11, dtype=torch.bool),
    "padding sees everything": lambda: BLOCKS | ~BLOCKS.any(-1, keepdim=True),
    "by kind of layer": lambda: {"full_attention": BLOCKS},
    "flex": lambda: create_block_mask(in_one_sample, 1, 1, 11, 11, "cpu"),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_of_four_dimensions_tells_samples_and_padding(form):
    assert _batch.extent(noted(torch.zeros(2, 11), attention_mask=MASKS[form]())) == (2 * 7, 2 * (9 + 16))


def test_the_callback_under_a_mask_of_four_dimensions(tmp_path):
    batch = {"input_ids": SAMPLES[None], "attention_mask": BLOCKS, "position_ids": torch.arange(11).expand(3, 1, -1)}
    work = flops.count(tiny_model.describe(), [3, 4])
    assert timed_training(tmp_path, batch=batch) == [(2 * 7, pytest.approx(2 * work.total / 1e9))] * 2


@pytest.mark.parametrize("place", ["last", "moved first", "first and last"])
def test_loggers_get_the_figures(tmp_path, place):
    callback, logged = flops.MFUCallback(peak_tflops=1), []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append(logs.get("mfu"))

    def move(trainer):
        if place == "moved first":
            trainer.remove_callback(callback)
        if place != "last":
            trainer.callback_handler.callbacks.insert(0, callback)

    history = train(tmp_path, callback, [Logger()], prepare=move)
    assert list(filter(None, logged)) == [entry["mfu"] for entry in history]


IDS, GRID = torch.arange(16).view(2, 1, 8), torch.tensor([[1, 2, 2]])  # two batches of one row
WHOLE, ENDS, MIDDLE = torch.arange(8), torch.tensor([0, 1, 6, 7]), torch.tensor([2, 3, 4, 5])


@pytest.mark.parametrize(
    ("sizes", "loader", "held", "batches"),
    [
        ({}, "accelerate's", [(0, WHOLE)] * 4, 4),
        ({"tp_size": 2}, "accelerate's", [(0, WHOLE)] * 4, 2),
        ({"cp_size": 2}, "accelerate's", [(0, ENDS), (0, MIDDLE), (1, ENDS), (1, MIDDLE)], 2),
        ({"sp_size": 2, "tp_size": 2}, "its own", [(0, WHOLE[:4])] * 2 + [(0, WHOLE[4:])] * 2, 1),
        ({}, "its own", [(0, WHOLE), (1, WHOLE)] * 2, 2),
    ],
    ids=["data", "tensor", "context", "sequence and tensor", "split within the model"],
)
def test_a_batch_that_ranks_share_counts_once(monkeypatch, sizes, loader, held, batches):
    loader = DataLoaderShard([]) if loader == "accelerate's" else []
    args = SimpleNamespace(parallelism_config=SimpleNamespace(**sizes))
    parallelism, config = _ranks.Parallelism.of(None, args, None, loader), tiny_model.describe()
    works = [_batch.Work() for _ in held]
    for work, (index, part) in zip(works, held, strict=True):
        batch = noted(IDS[index][:, part], position_ids=part[None], image_grid_thw=GRID)
        work.add(batch, config, {}, parallelism.sequence > 1)

    def gather(ranks, mine):
        ranks[:] = [(work, 1) for work in works]

    four = {"is_available": lambda: True, "is_initialized": lambda: True, "get_world_size": lambda: 4}
    monkeypatch.setattr(_ranks, "distributed", SimpleNamespace(**four, all_gather_object=gather))
    total = batches * flops.count(config, [8], GRID).total
    assert _ranks.rates(works[0], 1, parallelism) == (batches * 8, pytest.approx(total), 0, 4)


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 10**12, -1, 2.5, "28", True, [28]], ids=str)
def test_an_absurd_size_is_named(value):
    with pytest.raises(ValueError, match="the config's num_hidden_layers must be a whole number from 0 to 10000"):
        flops.count(TEXT | {"model_type": "llama", "num_hidden_layers": value}, [8])
