"""Two parts of a model that are large enough to time alone: the head with its loss, and an MoE block."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from accel._api._machine import dtype_name
from accel._loss import _head
from accel._loss._factors import Factors
from accel._models._building import new_config
from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel._support._runtime import require, synchronize
from accel.benchmarks.evidence import accel_at_work
from accel.benchmarks.memory import host_bytes, peak_memory
from accel.benchmarks.race import Turn, sample
from accel.benchmarks.subject import Subject, fill

Step = Callable[[], list[Tensor]]
_QUARTER, _ALL, _LOGPROBS = "loss, a quarter labelled", "loss, all labelled", "log-probs and entropy, all labelled"
_TRAINING, _PREFILL, _DECODE = "forward + backward", "forward", "one token"


def loss_cases(subject: Subject, device: torch.device) -> list["LossCase"]:
    return [LossCase(name, subject, device) for name in (_QUARTER, _ALL, _LOGPROBS)]


def experts_cases(subject: Subject, device: torch.device) -> list["ExpertsCase"]:
    if not has_experts(subject.description):
        raise Unavailable(f"{subject.label} has no experts. Choose an MoE model, such as 30B-A3B")
    return [ExpertsCase(name, subject, device) for name in (_TRAINING, _PREFILL, _DECODE)]


@dataclass(frozen=True)
class _PartCase:
    name: str
    subject: Subject
    device: torch.device

    def new_step(self, contender: str) -> Step:
        raise NotImplementedError

    def warm_up(self, contender: str) -> Turn:
        step = _step(self, contender)
        with accel_at_work(contender) as evidence:
            answers = sample(*step())
        return Turn(note=evidence.note, answers=answers)

    def turn(self, contender: str) -> Turn:
        with peak_memory(self.device, _idle_bytes()) as metrics:
            return Turn(_seconds(_step(self, contender), self.device), metrics)

    def _tokens(self, count: int, dtype: torch.dtype) -> Tensor:
        width = self.subject.description["text_config"]["hidden_size"]
        values = torch.randn(1, count, width, generator=torch.Generator().manual_seed(0))
        return values.to(self.subject.dtype).to(self.device, dtype).requires_grad_()


_current: dict[tuple[_PartCase, str], Step] = {}
_idle_bytes = functools.cache(lambda: host_bytes("VmRSS"))


def _step(case: _PartCase, contender: str) -> Step:
    if (case, contender) not in _current:
        torch.get_device_module(case.device).set_device(case.device)
        _idle_bytes()
        _current.clear()  # before the next one's memory is needed
        _current[case, contender] = case.new_step(contender)
    return _current[case, contender]


def _seconds(step: Step, device: torch.device) -> float:
    if device.type != "cpu":
        step()  # refills the allocator's pool
    synchronize(device)
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


class LossCase(_PartCase):
    """Forward and backward, with gradients for the hidden states and the weight."""

    suite = "loss"

    @property
    def size(self) -> str:
        text = self.subject.description["text_config"]
        sizes = f"{self.subject.tokens} tokens, hidden {text['hidden_size']}, vocabulary {text['vocab_size']}"
        return f"{self.subject.label}, {sizes}; {dtype_name(self.subject.dtype)}"

    @property
    def contenders(self) -> list[str]:
        if self.name == _LOGPROBS:
            return ["stock", "compiled", "accel"]
        return ["stock", "pytorch", "compiled", "liger", "liger-tuned", "accel"]

    def new_step(self, contender: str) -> Step:
        hidden, vocab_size = self._tokens(self.subject.tokens, self.subject.dtype)[0], self._vocab_size()
        head = nn.Linear(hidden.shape[1], vocab_size, bias=False, device="meta", dtype=hidden.dtype)
        fill(head.to_empty(device=self.device))
        labels = torch.randint(vocab_size, (len(hidden),), generator=torch.Generator().manual_seed(0)).to(self.device)
        if self.name == _QUARTER:
            labels[: -(len(labels) // 4)] = -100

        def step(function: Callable[..., Tensor]) -> list[Tensor]:
            loss = function(hidden, head.weight, labels)
            return [loss.detach(), *torch.autograd.grad(loss, [hidden, head.weight])]

        steps = [functools.partial(step, function) for function in self._functions(contender)]
        return min(steps, key=lambda step: _seconds(step, self.device)) if len(steps) > 1 else steps[0]

    def _vocab_size(self) -> int:
        return int(self.subject.description["text_config"]["vocab_size"])

    def _functions(self, contender: str) -> list[Callable[..., Tensor]]:
        """Of which the fastest is taken."""
        stock, ours = (_stock_policy, _our_policy) if self.name == _LOGPROBS else (_stock_loss, _our_loss)
        if contender.startswith("liger"):
            return list(map(_liger_loss, [4, 16, 64] if contender == "liger-tuned" else [1]))
        if contender == "pytorch":
            return [_pytorch_loss()]
        if contender == "compiled":
            return [torch.compile(stock)]
        return [ours if contender == "accel" else stock]


def _liger_loss(chunk_mem_const: int) -> Callable[..., Tensor]:
    loss = require("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return functools.partial(loss, chunk_mem_const=chunk_mem_const)


def _pytorch_loss() -> Callable[..., Tensor]:
    """Without options, it builds the logits as stock does."""
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        raise Unavailable("this release has no linear_cross_entropy in chunks")
    return functools.partial(functional.linear_cross_entropy, options=nn.LinearCrossEntropyOptions())


def _stock_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), labels)


def _our_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    total, count = _head.summed_loss(Factors(hidden, weight), labels)
    return total / count


def _stock_policy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logprobs = functional.linear(hidden, weight).float().log_softmax(1)
    return _policy_loss(logprobs.gather(1, labels[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1))


def _our_policy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    losses, entropy = _head.token_losses(Factors(hidden, weight), labels, entropy=True).unbind(1)
    return _policy_loss(-losses, entropy)


def _policy_loss(logprobs: Tensor, entropy: Tensor) -> Tensor:
    advantages = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    return -(advantages * logprobs + 0.01 * entropy).mean()


class ExpertsCase(_PartCase):
    """The router and the experts. Stock is transformers' default, a grouped matmul from 5.0."""

    suite = "experts"

    @property
    def size(self) -> str:
        return f"{self.subject.label}, one MoE block, {self.subject.tokens} tokens; {dtype_name(self.subject.dtype)}"

    @property
    def contenders(self) -> list[str]:
        names = ["stock", "stock-eager", "liger"]
        if self.device.type == "npu":
            names.append("verl")
        return [*names, "accel"]

    def new_step(self, contender: str) -> Step:
        block = _block(self.subject, contender, self.device).train(self.name == _TRAINING)
        x = self._tokens(1 if self.name == _DECODE else self.subject.tokens, self.subject.dtype)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(block.training):
                y = block(x)
            y = y[0] if isinstance(y, tuple) else y
            if not block.training:
                return [y]
            grad_x, *_ = torch.autograd.grad(y, [x, *block.parameters()], grad_outputs=x.detach())
            return [y, grad_x]

        return step


@functools.cache
def _block(subject: Subject, contender: str, device: torch.device) -> Any:
    subject.patch_for(contender)
    config = new_config(subject.with_depth(1, 1).description)
    if contender == "stock-eager":
        config._experts_implementation = "eager"
    with torch.device("meta"):
        model = require("transformers").AutoModelForImageTextToText.from_config(config, dtype=subject.dtype)
    block = model.model.language_model.layers[0].mlp.to_empty(device=device)
    fill(block)
    return block
