"""The suite's own working, on a tiny Llama in place of the download."""

import pytest
import torch
import transformers

import accel
from accel._cli import new_parser
from accel._models import tiny_inputs
from accel._support._log import Unavailable
from accel.benchmarks.implementations.ours import ACCEL
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import BenchmarkPlan
from accel.benchmarks.runner.run import _largest_error
from accel.benchmarks.suites import trained


def cases(model):
    options = new_parser().parse_args(["bench", "trained", "--device=cpu", f"--model={model}"])
    return trained.SUITE.cases(BenchmarkPlan(options))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=263, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tiny_inputs.byte_level_processor().tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("index", range(3), ids=["text", "perplexity", "fine-tuning"])
def test_each_case_passes_accel_and_fails_a_wrong_model(folder, monkeypatch, index):
    case = cases(folder)[index]
    stock = case.warm_up(STOCK).answers
    assert _largest_error(case.warm_up(ACCEL).answers, stock) <= case.tolerance
    accel.unpatch_all()
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda self, x: x)
    assert _largest_error(case.warm_up(STOCK).answers, stock) > case.tolerance


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(Unavailable, match=f"cannot load the model {tmp_path}"):
        cases(tmp_path)[0].warm_up(STOCK)
