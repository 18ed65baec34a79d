"""The first-use check of a patch: what stands in for an upstream function has to give that function's results."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from accel._context import current
from accel._dispatch._conditions import capture
from accel._dispatch._verify import checked_apart
from accel._registry._changes import Journal
from accel._registry._hooks import Patch
from accel._report._refusal import Refusal
from accel._splicing._releases import explained
from accel._support._log import Unavailable, describe, warn_once
from accel._support._runtime import synchronize
from accel._support._signals import raise_if_interruption

Results = Mapping[str, Any]
_TOLERANCE = 2e-3  # of the largest value, which allows for TF32


class Draws:
    """A probe's seeded inputs, on its device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def floats(self, *shape: int) -> Tensor:
        """In fp32. Both sides' gradients are compared too, with respect to each of these."""
        self.leaves.append(self.constants(*shape).requires_grad_())
        return self.leaves[-1]

    def constants(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.device)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device="cpu").to(self.device)


class Probe:
    """Compares a patch's code with upstream's, once for each device and variant. Make it while the patch is applied.

    Args:
        subject: Upstream's function, as the refusal names it.
        run: Takes `Draws` and the arguments of `why_not`. It returns the patch's results and upstream's, each by name.
            It runs on a thread of its own, and is stopped if it reaches other ranks or the global random state.
    """

    def __init__(self, subject: str, run: Callable[..., tuple[Results, Results]]) -> None:
        journal = current(Journal)
        self._subject, self._run = subject, run
        self._patch = journal.declared if journal and journal.declared else Patch(subject, "", bool)
        self._verdicts: dict[Hashable, Refusal | None] = {}

    def why_not(self, device: torch.device, variant: Hashable, *args: Any) -> Refusal | None:
        """`variant` tells apart the calls for which upstream may compute different things, such as its settings."""
        if is_dynamo_compiling():
            return Refusal("compiling", self._subject, "is being compiled")
        if (device, variant) not in self._verdicts:
            if refusal := capture(device):
                return refusal
            synchronize(device)  # the probe may read what another stream is still writing
            try:
                self._verdicts[device, variant] = checked_apart(lambda: self._compare(device, args), device)
            except torch.OutOfMemoryError:
                return Refusal(
                    "failed", self._subject, "could not be compared with accel's code yet, for lack of memory"
                )
            except Exception as error:
                raise_if_interruption(error)
                differs = f"does not agree with accel's code on a small input ({describe(error)})"
                refusal = explained(self._patch, Refusal("replaced", self._subject, differs))
                self._verdicts[device, variant] = refusal
                warn_once(f"the patch {self._patch.name} falls back: {refusal}")
        return self._verdicts[device, variant]

    def _compare(self, device: torch.device, args: tuple[Any, ...]) -> None:
        draws = Draws(device)
        with _Isolated():  # type: ignore[no-untyped-call]
            ours, theirs = self._run(draws, *args)
            if differing := ours.keys() ^ theirs.keys():
                raise Unavailable(f"only one of the two returns {min(differing)}")
            for name in theirs:
                _require_close(name, ours[name], theirs[name])
            weights = {name: draws.constants(*t.shape) for name, t in theirs.items() if isinstance(t, Tensor)}
            for pair in zip(*(_gradients(side, weights, draws.leaves) for side in (ours, theirs)), strict=True):
                _require_close("a gradient", *pair)


def _gradients(results: Results, weights: Mapping[str, Tensor], leaves: list[Tensor]) -> tuple[Tensor, ...]:
    if not leaves:
        return ()
    total = sum((results[name].to(weight.device) * weight).sum() for name, weight in weights.items())
    # The two sides may share a part of their graphs, and one may use no leaf.
    return torch.autograd.grad(total + 0 * leaves[0].sum(), leaves, retain_graph=True, materialize_grads=True)


def _require_close(name: str, ours: Any, theirs: Any) -> None:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        is_close = not isinstance(ours, Tensor) and not isinstance(theirs, Tensor) and ours == theirs
    elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        is_close = False
    elif theirs.is_floating_point() and theirs.numel():
        ours, theirs = ours.detach().cpu(), theirs.detach().cpu()
        is_close = bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
    else:
        is_close = torch.equal(ours.cpu(), theirs.cpu())
    if not is_close:
        raise Unavailable(f"{name} differs")


class _Isolated(TorchDispatchMode):
    """Ranks reach a probe at different times, so a collective would hang. A draw would change the run's samples."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise Unavailable(f"it communicates with other ranks through {func}")
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            raise Unavailable(f"it draws random numbers through {func}")
        return func(*args, **kwargs)
