"""Stock's answers on trained weights, whose activations have outliers that random ones lack. Nothing is timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from accel._support._log import Unavailable, describe
from accel._support._runtime import require
from accel.benchmarks.runner import BenchmarkPlan, Implementation, Suite, Turn, accel_at_work
from accel.benchmarks.runner.columns import metric

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = "Why is the sky blue by day and red at sunset?"
_NEW_TOKENS, _SCORED_TOKENS, _STEPS, _STEP_TOKENS = 48, 512, 30, 32


def load(name: str, dtype: torch.dtype, implementation: Implementation) -> tuple[Any, Any]:
    """The model and its tokenizer. Patches the whole process for `implementation`."""
    transformers = require("transformers")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        implementation.patch_process(config.model_type)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Unavailable(f"cannot load the model {name}: {describe(error)[:200]}") from error
    return model, tokenizer


def _prose(tokenizer: Any, tokens: int, device: torch.device) -> Tensor:
    """From the language reference that comes with Python."""
    ids: Tensor = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids
    return ids[:, :tokens].to(device)


def _greedy_text(model: Any, tokenizer: Any) -> Turn:
    chat = [{"role": "user", "content": _QUESTION}]
    prompt = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template
        else _QUESTION
    )
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
    text = " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())
    return Turn(metrics={"tokens": len(tokens)}, note=f'"{text}"', answers=[tokens.float().tolist()])


def _perplexity(model: Any, tokenizer: Any) -> Turn:
    ids = _prose(tokenizer, _SCORED_TOKENS, model.device)
    with torch.no_grad():
        perplexity = model(input_ids=ids, labels=ids, use_cache=False).loss.exp().item()
    return Turn(metrics={"tokens": ids.numel(), "perplexity": perplexity}, answers=[[perplexity]])


def _fine_tune(model: Any, tokenizer: Any) -> Turn:
    """Three passes over the text, so that the loss falls and a wrong gradient would show."""
    torch.manual_seed(0)
    batches = _prose(tokenizer, _STEPS // 3 * _STEP_TOKENS, model.device).split(_STEP_TOKENS, dim=1) * 3
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=model.device.type == "cpu" or None)
    losses = []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    metrics = {"tokens": sum(map(torch.numel, batches)), "first_loss": losses[0], "last_loss": losses[-1]}
    return Turn(metrics=metrics, answers=[[loss] for loss in losses])  # each step is compared on its own


def _cases(plan: BenchmarkPlan) -> list["TrainedCase"]:
    is_alone = len(set(plan.options.suites)) == 1  # beside another suite, --model is that one's
    model = plan.options.model if is_alone and plan.options.model else MODEL
    return [
        TrainedCase("greedy text, fp32", _greedy_text, torch.float32, 0, model, plan.device),
        TrainedCase("perplexity, bf16", _perplexity, torch.bfloat16, 5e-3, model, plan.device),
        TrainedCase(f"{_STEPS} steps of fine-tuning, fp32", _fine_tune, torch.float32, 1e-3, model, plan.device),
    ]


@dataclass(frozen=True)
class TrainedCase:
    name: str
    task: Callable[[Any, Any], Turn]
    dtype: torch.dtype
    tolerance: float
    model: str
    device: torch.device
    implementations = ("stock", "accel")

    @property
    def size(self) -> str:
        return Path(self.model).name

    def turn(self, implementation: Implementation) -> Turn:
        model, tokenizer = load(self.model, self.dtype, implementation)
        with accel_at_work(implementation) as evidence:
            turn = self.task(model.to(self.device), tokenizer)
        return replace(turn, note="; ".join(filter(None, [turn.note, evidence.note])))

    warm_up = turn


SUITE = Suite(
    "trained",
    "Check that accel gives the same answers as stock on trained weights. This downloads a model of 270 MB.",
    _cases,
    title="Answers on trained weights, measured",
    columns={
        "tokens": metric("tokens", "{:.0f}".format),
        "perplexity": metric("perplexity", "{:.3f}".format),
        "first loss": metric("first_loss", "{:.5f}".format),
        "last loss": metric("last_loss", "{:.5f}".format),
    },
    rounds=0,
    time_limit=600,
)
