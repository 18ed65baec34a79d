"""Compare a computation with stock's, both against float64."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._context import entered
from accel._dispatch._draws import Draws
from accel._registry._discovery import registry
from accel._registry._op import Args, Make, Op, as_tuple

_SLACK = 4 * torch.finfo(torch.float32).eps
_MARGIN = 1.1
# Over one rounding. A fused attention kernel also rounds the weights and their gradients, which adds a third to the
# error of its result, and about doubles that of dk.
_MARGIN_OF_ATTENTION, _MARGIN_OF_ITS_GRADIENTS = 2.0, 3.0


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Error:
    """Relative L2 errors against float64."""

    of: str
    ours: float
    stock: float
    margin: float = _MARGIN

    @property
    def allowed(self) -> float:
        return self.margin * self.stock + _SLACK

    @property
    def beside(self) -> str:
        """What it is held to, in words."""
        source = "in PyTorch" if self.margin == _MARGIN else "from rounding alone"
        return f"{self.stock:.2e} {source}"

    def require_no_worse(self) -> None:
        if not self.ours <= self.allowed:  # written so that NaN fails
            raise Disagreement(f"the error of the {self.of} is {self.ours:.2e}, against {self.beside}")


def relative_error(value: Tensor, truth: Tensor) -> float:
    value, truth = _float64(value), _float64(truth)
    return float((value - truth).norm() / truth.norm().clamp_min(1e-300))


@contextlib.contextmanager
def full_fp32(device: torch.device) -> Iterator[bool]:
    """Turns TF32 off for the whole process, and afterwards back. Yields whether it was on.

    By default a GPU's convolutions round fp32 inputs to 10 bits, as an NPU's do to HF32. Stock's patch embedding is
    one, so an fp32 model then differs from the patched one by far more than any right kernel would make it.
    """
    backends = [backend for backend in registry().backends if backend.device_type == device.type]
    switches = [switch for backend in backends if backend.tf32 for switch in backend.tf32()]
    allowed = [switch for switch in switches if getattr(*switch)]
    with contextlib.ExitStack() as stack:
        for switch in allowed:
            stack.callback(setattr, *switch, True)
            setattr(*switch, False)
        yield bool(allowed)


def maker(device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> Make:
    """Seeded inputs that leave the global random state alone."""
    generator = torch.Generator().manual_seed(seed)

    def make(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype).to(device)

    return make


def compare(op: Op, run: Callable[..., Any], args: Args, *, backward: bool) -> list[Error]:
    """Raise `Disagreement` unless `run` is as good as the op's reference, and return its errors."""
    if op.random:
        return _compare_draws(op, run, args)
    backward = backward and bool(op.differentiable)
    yardstick = partial(_rounded_once, op) if op.uses_sdpa else op.reference
    with torch.no_grad():
        results = as_tuple(yardstick(*_with_own_buffers(op, args)))
    grad_outputs = [maker(t.device, t.dtype, 1 + i)(*t.shape) for i, t in enumerate(results)] if backward else []
    given = [t for t in (*args, *grad_outputs) if isinstance(t, Tensor)]
    before = [_float64(t) for t in given]

    exact_args = tuple(map(_exact, args))
    truths = _evaluate(op, op.reference, exact_args, [_float64(t) for t in grad_outputs])
    stocks = _evaluate(op, yardstick, args, grad_outputs)
    values = _evaluate(op, run, args, grad_outputs)

    if not all(torch.equal(_float64(t), old) for t, old in zip(given, before, strict=True)):
        raise Disagreement("the kernel overwrites an input or the incoming gradient")
    errors = []
    for (name, value), stock, truth in zip(values.items(), stocks.values(), truths.values(), strict=True):
        _require_same_kind(name, value, stock)
        if not value.is_floating_point() and not torch.equal(value.cpu(), truth):
            raise Disagreement(f"the {name} is not exact")
        errors.append(Error(name, relative_error(value, truth), relative_error(stock, truth), _margin(op, name)))
        errors[-1].require_no_worse()
    return errors


def _margin(op: Op, compared: str) -> float:
    if not op.uses_sdpa:
        return _MARGIN
    return _MARGIN_OF_ITS_GRADIENTS if compared.startswith("gradient") else _MARGIN_OF_ATTENTION


def _rounded_once(op: Op, *args: Any) -> Tensor:
    """The reference in fp32 on the host. No kernel of the device's SDPA runs, so cuDNN builds no plan for a check."""
    wide = [_on_host(arg, torch.float32) for arg in args]
    with torch.autocast("cpu", enabled=False):
        result: Tensor = op.reference(*wide)
    for name, arg, written in zip(op.parameters, args, wide, strict=True):
        if name in op.writes:
            arg.copy_(written)
    return result.to(args[0])


def _compare_draws(op: Op, run: Callable[..., Any], args: Args) -> list[Error]:
    module, where = _owner_of_generator(args[0].device)
    start = module.get_rng_state(*where)
    (stocks, stock_state), (values, state) = _draw(op.reference, args, start), _draw(run, args, start)
    for value, stock in zip(values, stocks, strict=True):
        _require_same_kind("result", value, stock)
        if not torch.equal(value, stock):
            raise Disagreement("the random numbers of the result differ from those that PyTorch draws")
    if not torch.equal(state, stock_state):
        raise Disagreement("the kernel leaves the random generator in a different state than PyTorch does")
    return [Error("result", 0.0, 0.0)]


def _draw(run: Callable[..., Any], args: Args, start: Tensor) -> tuple[Args, Tensor]:
    """The results of two calls, and the generator's state after them. The default one is put back if it was used."""
    draws, (module, where) = Draws(args[0].device, start), _owner_of_generator(args[0].device)
    try:
        with entered(draws):
            # Twice, since a generator that was just seeded has no offset for a kernel to get wrong.
            results = *as_tuple(run(*args)), *as_tuple(run(*args))
        return results, draws.generator.get_state() if draws.generator else module.get_rng_state(*where)
    finally:
        if draws.generator is None:
            module.set_rng_state(start, *where)


def _owner_of_generator(device: torch.device) -> tuple[Any, Args]:
    return (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))


def _require_same_kind(name: str, value: Tensor, stock: Tensor) -> None:
    if (value.dtype, value.shape, value.device) != (stock.dtype, stock.shape, stock.device):
        raise Disagreement(f"the {name} is {_kind(value)}, but should be {_kind(stock)}")


def _evaluate(op: Op, run: Callable[..., Any], args: Args, grad_outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    args = op.needing_gradients(_with_own_buffers(op, args), bool(grad_outputs))
    results = as_tuple(run(*args))
    values = {f"result {i + 1}" if i else "result": t for i, t in enumerate(results)}
    named = dict(zip(op.parameters, args, strict=True))
    values |= {name: named[name] for name in op.writes if named[name] is not None}
    if grad_outputs:
        gradients = torch.autograd.grad(results, op.leaves(args), grad_outputs)
        names = [
            name for name, arg in zip(op.parameters, args, strict=True) if name in op.differentiable and arg is not None
        ]
        values |= {f"gradient of {name}": t for name, t in zip(names, gradients, strict=True)}
    return values


def _with_own_buffers(op: Op, args: Args) -> Args:
    """Or what one run wrote would hide that the next wrote nothing."""
    named = zip(op.parameters, args, strict=True)
    return tuple(arg.clone() if name in op.writes and arg is not None else arg for name, arg in named)


def _exact(arg: Any) -> Any:
    return _on_host(arg.detach(), torch.float64) if isinstance(arg, Tensor) else arg


def _on_host(arg: Any, dtype: torch.dtype) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    return arg.cpu().to(dtype, copy=True) if arg.is_floating_point() else arg.cpu()


def _float64(tensor: Tensor) -> Tensor:
    # On the host, since an NPU has no float64.
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
