"""A round that checks 8 tokens has about the launches of a plain step, and one host-device sync."""

import pytest
import torch

import accel
from accel._models import tiny_model
from accel._models._building import new_model
from accel._models._released import resized
from accel.benchmarks.implementations.drafts import ACCEL_DRAFTS
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.runner.subject import Subject
from accel.benchmarks.suites.generate.calls import QWEN_SAMPLING
from accel.benchmarks.suites.generate.rounds import WIDTH, RoundCase
from accel.patches.transformers.speculation.rounds import Speculation
from helpers import fallbacks, lacks_tensor_cores

# With one layer, the work around the model counts for the most.
ONE_LAYER = resized(tiny_model.describe(), layers=1, blocks=1)
each_choice = pytest.mark.parametrize("choice", ["greedy", "sampled"])


@pytest.mark.rig("ascend")
@each_choice
def test_on_an_npu(choice):
    subject = Subject.of("tiny", resized(ONE_LAYER, vocab=1 << 17), 32, torch.bfloat16)  # too large to be computed
    lookup, assistant = (
        RoundCase("", subject, torch.device("npu:0"), each, choice) for each in ("lookup", "assistant")
    )
    plain = lookup.warm_up(ACCEL).metrics
    for case in (lookup, assistant):
        counts = case.warm_up(ACCEL_DRAFTS).metrics
        assert 0 < counts["launches"] <= 1.2 * plain["launches"]
        assert counts["host_syncs"] == 1
        assert bool(counts["drafter_launches"]) == (case is assistant)


@pytest.fixture
def rounds(driver, monkeypatch):
    """What the driver has seen in each round. It also sees a copy to the device that waits."""
    seen, run = [], Speculation._round

    def run_and_count(speculation):
        with driver.counting("launches", "syncs", "replays") as counts:
            run(speculation)
        seen.append(counts)

    monkeypatch.setattr(Speculation, "_round", run_and_count)
    return seen


def generate_on_a_gpu(choice, tokens, **options):
    """On a model that always picks token 1, so each draft is accepted."""
    options |= QWEN_SAMPLING if choice == "sampled" else {"do_sample": False}
    ids = torch.tensor([[5, 1, 1]], device="cuda")
    return says_one().generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=2, **options
    )


def says_one():
    torch.manual_seed(0)
    model = new_model(ONE_LAYER).eval().bfloat16()
    with torch.no_grad():
        model.get_input_embeddings().weight.fill_(100)
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
        model.lm_head.weight[1] = 1
    return model.cuda()


@pytest.mark.rig("cuda")
@each_choice
def test_launches_on_a_gpu(driver, rounds, choice):
    if lacks_tensor_cores("cuda"):
        pytest.skip("the kernels for decoding need tensor cores")

    def launches_for(tokens):
        with driver.counting("launches") as counts:
            generate_on_a_gpu(choice, tokens)
        return counts["launches"]

    accel.patch_all(skip="decode_graph")  # a replay would hide them
    generate_on_a_gpu(choice, 2)  # which checks the kernels
    plain = launches_for(3) - launches_for(2)
    generate_on_a_gpu(choice, 1 + 2 * WIDTH, prompt_lookup_num_tokens=WIDTH - 1)
    assert accel.status().speculation.tokens_per_round == WIDTH
    assert 0 < rounds[-1]["launches"] <= 1.2 * plain
    assert rounds[-1]["syncs"] == 1


@pytest.mark.rig("cuda")
@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@each_choice
def test_a_replayed_round_has_one_sync(rounds, drafter, choice):
    drafting = {"prompt_lookup_num_tokens": 1}
    if drafter == "assistant":
        drafting = {"assistant_model": says_one(), "num_assistant_tokens": 1}
    accel.patch_all(skip="cuda")  # whose Triton kernels the rig is slow to interpret
    generate_on_a_gpu(choice, 1 + 2 * 16, **drafting)
    assert not fallbacks("speculation") | fallbacks("decode_graph")
    assert (rounds[-1]["replays"], rounds[-1]["syncs"]) == (1 if drafter == "lookup" else 2, 1)
