import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from accel import flops
from accel._cli import tiny_model
from accel._models import MODEL_TYPES, RELEASED, new_model
from accel.flops import _callback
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
def test_the_peak_of_a_device():
    assert flops.peak_tflops(torch.device("npu:0")) == 294.91


def test_mfu():
    assert flops.mfu(400e12, 2, peak_tflops=100, devices=8) == 0.25
    with pytest.raises(ValueError, match="seconds must be positive"):
        flops.mfu(1, 0, peak_tflops=1)


def train(folder, callback, extra=()):
    """Four steps of two batches each, with a log and an evaluation after every second one."""
    batch = tiny_model.batch()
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
        tiny_model.build(),
        arguments,
        data_collator=lambda _: batch | {"labels": batch["input_ids"]},
        train_dataset=[{}] * 16,
        eval_dataset=[{}],
        callbacks=[*extra, callback],
    )
    trainer.train()
    assert not trainer.model._forward_pre_hooks
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def timed_training(folder):
    """By a clock on which a step takes a second and an evaluation an hour."""
    clock = SimpleNamespace(now=0.0)

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.now += 1

        def on_prediction_step(self, *args, **kwargs):
            clock.now += 3600

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_callback, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        logs = train(folder, flops.MFUCallback(peak_tflops=0.001), [Tick()])
    return [(entry["tokens_per_second"], entry["mfu"]) for entry in logs]


def expected_mfu():
    work = flops.count(tiny_model.describe(), [18, 13], [[1, 4, 6], [1, 4, 2]], [[2, 2, 4]])
    return pytest.approx(2 * work.total / 1e9)


def test_the_callback_counts_neither_padding_nor_evaluation(tmp_path):
    assert timed_training(tmp_path) == [(2 * (18 + 13), expected_mfu())] * 2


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
        ({}, [5]),
    ],
)
def test_packed_samples_are_told_apart(inputs, expected):
    assert _callback._lengths(dict.fromkeys(_callback._INPUTS) | {"shape": (1, 5)} | inputs) == expected
