"""Greedy speculation beside plain decoding, where the drafts are mostly right, never right, or right by arrangement."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

import accel
from accel._api._status import Speculation, Status
from accel._support._log import Unavailable, describe
from accel.benchmarks.implementations.drafts import ACCEL_DRAFTS, STOCK_DRAFTS
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Turn, accel_at_work, timed
from accel.benchmarks.runner.resident_model import ResidentModel, kept
from accel.benchmarks.runner.subject import SMOLLM2, Batch, Subject, TextSubject, new_sample, padded
from accel.benchmarks.suites import trained
from accel.benchmarks.suites.generate.passages import PASSAGES

_REQUEST = "Repeat this text word for word."
_GIVEN_WORDS = 4  # of the answer, without which so small a model may chat instead
_ASSISTANT = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3}
_A_ROUND = 3  # tokens, where that is arranged


def trained_cases(plan: BenchmarkPlan) -> list["_TrainedCase"]:
    subject = TextSubject.of(trained.MODEL, SMOLLM2, 0, torch.float32)
    new_tokens = plan.options.new_tokens or 128

    def case(kind: type[_TrainedCase], name: str, rows: int, draft: int) -> _TrainedCase:
        return kind(f"speculation, {name}, drafts of {draft}", subject, plan.device, new_tokens, rows, draft)

    # From about 8 tokens in all, a CPU's step is bound by arithmetic. So a batch gains nothing from long drafts.
    return [
        case(_TrainedCase, "copying, batch size 1", rows=1, draft=11),
        case(_TrainedCase, "copying, batch size 4", rows=4, draft=3),
        case(_RejectedLookupCase, "rejected lookups", rows=1, draft=11),
        case(_RejectedAssistantCase, "rejected assistant", rows=1, draft=4),
    ]


@dataclass(frozen=True)
class _DraftCase(ModelCase):
    """Its seconds are those of a token for each row, after the first. The tokens must be stock's."""

    new_tokens: int
    implementations: ClassVar[tuple[str, ...]] = ("stock", "stock-drafts", "accel", "accel-drafts")
    tolerance = 0

    def prepared(self, implementation: Implementation) -> contextlib.AbstractContextManager[tuple[Any, Batch]]:
        """Yields the model, and the arguments of a plain call."""
        raise NotImplementedError

    def drafting(self, model: Any) -> dict[str, Any]:
        """The further arguments that ask for speculation."""
        raise NotImplementedError

    def warm_up(self, implementation: Implementation) -> Turn:
        with self.prepared(implementation) as (model, inputs), accel_at_work(implementation, generating=True) as turn:
            before = accel.status()
            try:
                sequences = model.generate(**self._arguments(implementation, model, inputs))
            except ValueError as error:  # as stock raises for a second row
                raise Unavailable(describe(error)[:200]) from error
        if implementation is ACCEL_DRAFTS and accel.status().speculation == before.speculation:
            hint = turn.note or "run `accel doctor` to look for the cause"
            raise Unavailable(f"accel did not use speculative decoding ({hint})")
        turn.answers = sequences[:, inputs["input_ids"].shape[1] :].float().tolist()
        turn.metrics["tokens"] = len(sequences)
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        """The first token is timed in a call of its own, since a callback would put speculation on a slower path."""
        with self.prepared(implementation) as (model, inputs):
            arguments = self._arguments(implementation, model, inputs)

            def seconds_for(tokens: int) -> float:
                return timed(lambda: model.generate(**arguments | {"max_new_tokens": tokens}), self.device)[0]

            if self.device.type != "cpu":
                seconds_for(2)  # refills the allocator's pool
            first, before = seconds_for(1), accel.status()
            rest = seconds_for(self.new_tokens) - first
        metrics = {"first_token_seconds": first} | _metrics_since(before)
        return Turn(rest / (self.new_tokens - 1) if rest > 0 else None, metrics)

    def _arguments(self, implementation: Implementation, model: Any, inputs: Batch) -> dict[str, Any]:
        model.eval().generation_config.eos_token_id = None  # so that no row stops early
        drafting = self.drafting(model) if implementation in (STOCK_DRAFTS, ACCEL_DRAFTS) else {}
        return {**inputs, **drafting, "max_new_tokens": self.new_tokens, "do_sample": False}


def _metrics_since(before: Status) -> dict[str, float]:
    after, metrics = accel.status(), {}
    steps = {name: n - getattr(before.decoding, name) for name, n in vars(after.decoding).items()}
    if steps["captures"]:
        metrics["capture_seconds"] = steps["capture_seconds"]
        metrics["replayed"] = steps["replayed_steps"] / (steps["replayed_steps"] + steps["eager_steps"])
    totals = Speculation(**{name: n - getattr(before.speculation, name) for name, n in vars(after.speculation).items()})
    if totals.rounds:
        metrics["tokens_per_round"] = totals.tokens_per_round
        metrics["drafted_rounds"] = totals.rounds / (totals.rounds + totals.plain_rounds)
    return metrics


@dataclass(frozen=True)
class _TrainedCase(_DraftCase):
    """The subject's label names the checkpoint. Each row asks it to repeat a passage of its own."""

    rows: int
    draft: int
    options: ClassVar[dict[str, Any]] = {}

    @property
    def size(self) -> str:
        return f"{Path(self.subject.label).name}, trained; fp32; {self.new_tokens} new tokens"

    @contextlib.contextmanager
    def prepared(self, implementation: Implementation) -> Iterator[tuple[Any, Batch]]:
        model, tokenizer = kept(trained.load, self.subject.label, self.subject.dtype, implementation)
        prompts = []
        for passage in PASSAGES[: self.rows]:
            chat = [{"role": "user", "content": f"{_REQUEST}\n\n{passage}"}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            prompts.append(prompt + " ".join(passage.split()[:_GIVEN_WORDS]))
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt", return_token_type_ids=False)
        yield model, {**batch, **self.options}

    def drafting(self, model: Any) -> dict[str, Any]:
        return {"prompt_lookup_num_tokens": self.draft}


class _RejectedCase(_TrainedCase):
    implementations = ("stock", "accel", "accel-drafts")

    def turn(self, implementation: Implementation) -> Turn:
        """Stock only gives the tokens. Its time would be that of the copying case again."""
        return (
            super().turn(implementation)
            if implementation.is_accel
            else Turn(note="it only supplies the expected tokens, and is not timed")
        )


class _RejectedLookupCase(_RejectedCase):
    """A lookup proposes a token that has followed the latest one before, which is just what this option forbids."""

    options: ClassVar[dict[str, Any]] = {"no_repeat_ngram_size": 2}


class _RejectedAssistantCase(_RejectedCase):
    def drafting(self, model: Any) -> dict[str, Any]:
        torch.manual_seed(0)
        config = type(model.config)(**SMOLLM2 | _ASSISTANT | {"vocab_size": model.config.vocab_size})
        return {"assistant_model": type(model)(config).eval(), "num_assistant_tokens": self.draft}


class ArrangedCase(_DraftCase):
    """Made-up weights have no acceptance of their own. So the model counts 1, 2, 3, ..., and its prompt has the same
    numbers with a 0 after every third. Each lookup is then right for two tokens, to which the model adds one.

    Only values are arranged: each step still reads all the weights, and the call is an ordinary one.
    """

    @property
    def size(self) -> str:
        return f"{self.subject.size}; drafts of 7, arranged for {_A_ROUND} tokens a round; {self.new_tokens} new tokens"

    def drafting(self, model: Any) -> dict[str, Any]:
        return {"prompt_lookup_num_tokens": 7}

    @contextlib.contextmanager
    def prepared(self, implementation: Implementation) -> Iterator[tuple[Any, Batch]]:
        resident = kept(ResidentModel, _untied(self.subject), implementation, self.device)
        batch = self._batch(resident.model.config)
        with resident.on_device():
            _make_it_count(resident.model, self.new_tokens + 1)
            yield resident.model, batch

    def _batch(self, config: Any) -> Batch:
        """The images, zeros up to the subject's length, the numbers, and then a 1."""
        if self.new_tokens + _A_ROUND >= min(config.vision_start_token_id, config.image_token_id):
            raise Unavailable(
                "this case needs a vocabulary larger than the answer. Raise --vocab or lower --new-tokens"
            )
        starts = range(2, self.new_tokens + 2, _A_ROUND)
        text = [token for start in starts for token in (*range(start, start + _A_ROUND), 0)] + [1]
        length = max(self.subject.tokens, self.subject.tokens // 2 + len(text))
        sample = new_sample(config, length, self.subject.grids, torch.Generator().manual_seed(0))
        ids = sample["input_ids"].masked_fill_(sample["labels"] >= 0, 0)
        ids[-len(text) :] = torch.tensor(text)
        return {name: tensor.to(self.device) for name, tensor in padded([sample], config).items() if name != "labels"}


def _untied(subject: Subject) -> Subject:
    untied = {"tie_word_embeddings": False}
    description = subject.description | untied | {"text_config": subject.text_config | untied}
    return Subject.of(subject.label, description, subject.tokens, subject.dtype)


@torch.no_grad()
def _make_it_count(model: Any, tokens: int) -> None:
    """These embeddings outweigh all that the layers add, and the LM head has each in the row of the next token."""
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    signs = embeddings[:tokens].sign()
    embeddings[:tokens], head[1 : tokens + 1] = 64 * signs, signs / 16
