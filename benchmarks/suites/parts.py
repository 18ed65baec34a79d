"""Two parts of a model that are large enough to time alone: the LM head with its loss, and an MoE block."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from accel._api._machine import dtype_name
from accel._loss import _head
from accel._loss._factors import Factors
from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel.benchmarks.runner import BenchmarkPlan, Implementation, ModelCase, Suite, Turn, accel_at_work, sample, timed
from accel.benchmarks.runner.columns import PEAK_MEMORY, TIMES
from accel.benchmarks.runner.memory import host_bytes, peak_memory
from accel.benchmarks.runner.resident_model import kept
from accel.benchmarks.runner.subject import fill

Step = Callable[[], list[Tensor]]
_QUARTER, _ALL, _LOGPROBS = "loss, a quarter labelled", "loss, all labelled", "log-probs and entropy, all labelled"
LOSSES = [_QUARTER, _ALL, _LOGPROBS]
_TRAINING, _PREFILL, _DECODE = "forward + backward", "forward", "one token"
_idle_bytes = functools.cache(lambda: host_bytes("VmRSS"))


class _PartCase(ModelCase):
    def new_step(self, implementation: Implementation) -> Step:
        raise NotImplementedError

    def warm_up(self, implementation: Implementation) -> Turn:
        step = self._step(implementation)
        with accel_at_work(implementation) as turn:
            turn.answers = sample(*step())
        return turn

    def turn(self, implementation: Implementation) -> Turn:
        step = self._step(implementation)
        with peak_memory(self.device, _idle_bytes()) as metrics:
            return Turn(self.seconds(step), metrics)

    def seconds(self, step: Step) -> float:
        if self.device.type != "cpu":
            step()  # refills the allocator's pool
        return timed(step, self.device)[0]

    def hidden_states(self, tokens: int) -> Tensor:
        width = self.subject.description["text_config"]["hidden_size"]
        values = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(0))
        return values.to(self.subject.dtype).to(self.device).requires_grad_()

    def _step(self, implementation: Implementation) -> Step:
        torch.get_device_module(self.device).set_device(self.device)
        _idle_bytes()  # before anything is built
        return kept(type(self).new_step, self, implementation)


class LossCase(_PartCase):
    """Forward and backward, with gradients for the hidden states and the weight."""

    @property
    def size(self) -> str:
        text = self.subject.description["text_config"]
        sizes = f"{self.subject.tokens} tokens, hidden {text['hidden_size']}, vocabulary {text['vocab_size']}"
        return f"{self.subject.label}, {sizes}; {dtype_name(self.subject.dtype)}"

    @property
    def implementations(self) -> list[str]:
        if self.name == _LOGPROBS:
            return ["stock", "compiled", "accel"]
        return ["stock", "pytorch", "compiled", "liger", "liger-tuned", "accel"]

    def new_step(self, implementation: Implementation) -> Step:
        hidden = self.hidden_states(self.subject.tokens)[0]
        vocab_size = self.subject.description["text_config"]["vocab_size"]
        head = nn.Linear(hidden.shape[1], vocab_size, bias=False, device="meta", dtype=hidden.dtype)
        fill(head.to_empty(device=self.device))
        labels = torch.randint(vocab_size, (len(hidden),), generator=torch.Generator().manual_seed(0)).to(self.device)
        if self.name == _QUARTER:
            labels[: -(len(labels) // 4)] = -100

        def step(function: Callable[..., Tensor]) -> list[Tensor]:
            loss = function(hidden, head.weight, labels)
            return [loss.detach(), *torch.autograd.grad(loss, [hidden, head.weight])]

        stock, ours = (_stock_policy, _our_policy) if self.name == _LOGPROBS else (_stock_loss, _our_loss)
        functions = [ours] if implementation.is_accel else implementation.losses(stock)
        steps = [functools.partial(step, function) for function in functions]
        return min(steps, key=self.seconds) if len(steps) > 1 else steps[0]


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


LOSS = Suite(
    "loss",
    "Time the LM head and the loss, forward and backward.",
    lambda plan: [LossCase(name, subject, plan.device) for subject in plan.subjects() for name in LOSSES],
    title="LM head and loss, forward + backward, measured",
    columns=TIMES | {"peak memory": PEAK_MEMORY},
    order=40,
)


def _experts_cases(plan: BenchmarkPlan) -> list["ExpertsCase"]:
    subjects = plan.subjects(usual="Qwen3-VL-30B-A3B")
    if not has_experts(subjects[0].description):
        raise Unavailable(f"{subjects[0].label} has no experts. Choose an MoE model, as in --model 30B-A3B")
    return [ExpertsCase(name, subject, plan.device) for subject in subjects for name in (_TRAINING, _PREFILL, _DECODE)]


class ExpertsCase(_PartCase):
    """The router and the experts. Stock is transformers' default, a grouped matmul from 5.0."""

    implementations = ("stock", "liger", "accel")

    @property
    def size(self) -> str:
        return f"{self.subject.label}, one MoE block, {self.subject.tokens} tokens; {dtype_name(self.subject.dtype)}"

    def new_step(self, implementation: Implementation) -> Step:
        model = self.subject.with_depth(1, 1).on_meta(implementation)
        block = model.model.language_model.layers[0].mlp.to_empty(device=self.device).train(self.name == _TRAINING)
        fill(block)
        x = self.hidden_states(1 if self.name == _DECODE else self.subject.tokens)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(block.training):
                y = block(x)
            y = y[0] if isinstance(y, tuple) else y
            if not block.training:
                return [y]
            grad_x, *_ = torch.autograd.grad(y, [x, *block.parameters()], grad_outputs=x.detach())
            return [y, grad_x]

        return step


EXPERTS = Suite(
    "experts",
    "Time one mixture-of-experts (MoE) block.",
    _experts_cases,
    title="MoE block, measured",
    columns=TIMES | {"peak memory": PEAK_MEMORY},
    order=50,
)
