"""TRL, ms-swift and LLaMA-Factory under DeepSpeed on two ranks. The logged figures must be stock's."""

import importlib.util
import json

import pytest
from zero import trainers
from zero.jobs import KERNELS

from accel._models import tiny_inputs
from accel.benchmarks.suites.trainers._workload import Sample
from accel.benchmarks.suites.trainers.llamafactory import save_datasets
from documented_runs import assert_same_logs, save_checkpoint

pytestmark = [
    pytest.mark.on_demand,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    save_checkpoint(folder / "model")
    samples = [Sample(folder / f"{n}.png", "What is it?", "A set" + " of" * (n % 5), "No idea") for n in range(12)]
    for n, sample in enumerate(samples):
        tiny_inputs.generated_image().rotate(30 * n).resize((32 + 8 * (n % 3), 32)).save(sample.image)
    save_datasets(folder, samples)
    # ms-swift keeps its ranks in step by itself, so there most batches have no image.
    rows = [
        {
            "messages": [
                {"role": "user", "content": "<image>" * has_image + question},
                {"role": "assistant", "content": chosen},
            ],
            "images": [str(image)] * has_image,
        }
        for (image, question, chosen, _), has_image in zip(samples, [1, 0, 0] * 4, strict=True)
    ]
    for method, more in {"sft": {}, "dpo": {"rejected_response": "No idea"}}.items():
        (folder / f"{method}.jsonl").write_text("\n".join(json.dumps(row | more) for row in rows))
    return folder


def like_stock(ranks, trainer, folder, stage, method, lora, but=()):
    stock, fused = (
        ranks.run(trainers.run, trainer, folder, stage, options, method=method, lora=lora)[0]
        for options in (None, ("fused_loss", "compact"))
    )
    for run in (stock, fused):  # at first the model is its own reference, so rounding decides which reward is higher
        run.logs[0].pop("rewards/accuracies", None)
    assert_same_logs(*([{k: v for k, v in log.items() if k not in but} for log in run.logs] for run in (fused, stock)))
    assert set(fused.calls) >= KERNELS | ({"lora_linear"} if lora else set())
    assert fused.chunks
    assert fused.saved.shared_tokens
    assert method == "sft" or fused.saved.shared_patches
    assert [each for each in fused.fallbacks if each[0] in ("compact", "fused_loss", "token_logprobs")] == []


@pytest.mark.parametrize(
    ("stage", "method", "lora"), [(3, "sft", False), (3, "dpo", False), (3, "grpo", True), (2, "dpo", True)]
)
def test_trl(ranks, folder, stage, method, lora):
    pytest.importorskip("trl", minversion="1.20")
    like_stock(ranks, trainers.with_trl, folder, stage, method, lora)


@pytest.mark.skipif(not importlib.util.find_spec("swift"), reason="ms-swift is not installed")
@pytest.mark.parametrize(("stage", "method", "lora"), [(3, "sft", False), (3, "dpo", True), (2, "sft", True)])
def test_ms_swift(ranks, folder, stage, method, lora):
    """Its SFT takes the accuracy from the logits."""
    like_stock(ranks, trainers.with_ms_swift, folder, stage, method, lora, but=["token_acc"])


@pytest.mark.skipif(not importlib.util.find_spec("llamafactory"), reason="LLaMA-Factory is not installed")
@pytest.mark.parametrize(("stage", "method", "lora"), [(3, "sft", False), (3, "dpo", True)])
def test_llamafactory(ranks, folder, stage, method, lora):
    """Its mean logits include the padding, whose values `compact` changes."""
    like_stock(ranks, trainers.with_llamafactory, folder, stage, method, lora, but=["logits/chosen", "logits/rejected"])
