import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from accel._report._record import record
from accel._support._runtime import synchronize
from accel.flops import _batch, _peaks, _ranks
from accel.flops._count import count

_TOWERS = {"frozen_vision": "visual", "frozen_audio": "audio_tower"}


class MFUCallback(TrainerCallback):  # type: ignore[misc]
    """A callback that adds `tokens_per_second` and `mfu` to the logs of a transformers `Trainer`.

    The figures cover all ranks together, and loggers such as TensorBoard receive them. They leave out padding, the
    tokens that a fused loss keeps from the LM head, and the time spent evaluating or saving. A batch that several ranks
    share through tensor, context or sequence parallelism counts once.

    Each sample is counted as if it ran alone. When `compact=True` computes a shared token only once, `mfu` therefore
    overstates the work of the device. The log then also has `shared_tokens`, the fraction of the tokens that were not
    computed.

    Args:
        peak_tflops: The peak of one device, in TFLOP/s. By default, it is looked up with `accel.flops.peak_tflops`.

    Raises:
        ValueError: If `peak_tflops` is not positive. It is also raised when training begins, if the peak of the device
            is unknown or `count` does not support the model.

    Example::

        trainer = Trainer(model, args, train_dataset=dataset, callbacks=[accel.flops.MFUCallback()])
    """

    def __init__(self, *, peak_tflops: float | None = None) -> None:
        if peak_tflops is not None and not peak_tflops > 0:
            raise ValueError(f"peak_tflops must be positive, not {peak_tflops}")
        self._peak = peak_tflops
        self._remove_hook: Callable[[], None] = lambda: None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        self._peak = self._peak or _peaks.peak_tflops(args.device)
        self._config, parameters = model.config, list(model.named_parameters())
        # One process can drive several devices, by a device map or by DataParallel.
        self._devices = max(1, args.n_gpu, len({p.device for _, p in parameters if p.device.type == args.device.type}))
        paths = [(set(name.split(".")), p) for name, p in parameters]
        self._frozen = {
            option: not any(p.requires_grad for path, p in paths if tower in path) for option, tower in _TOWERS.items()
        }
        self._frozen["frozen_text"] = _mostly_frozen(p for path, p in paths if path.isdisjoint(_TOWERS.values()))
        count(self._config, [])  # an unsupported model is better refused now than at the first log
        trainer = _calling_trainer()
        self._parallelism = _ranks.Parallelism.of(trainer, args, model, others.get("train_dataloader"))
        self._batches: list[_batch.Batch] = []
        self._work = _batch.Work()
        self._seconds, self._since = 0.0, time.perf_counter()
        self._remove_hook()  # of a run that raised
        hooks = contextlib.ExitStack()
        hooks.enter_context(model.register_forward_pre_hook(self._note_start))
        hooks.enter_context(model.register_forward_hook(self._note_batch, with_kwargs=True))
        if trainer is not None:
            hooks.enter_context(_logging_first(self, trainer.callback_handler))
        self._remove_hook = hooks.close

    def on_train_end(self, *args: Any, **_: Any) -> None:
        self._remove_hook()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_start(self, *_: Any) -> None:
        self._shared_before = record.counters["compact"]["shared_tokens"]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_batch(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        # Read only when the step has ended, so that the forward does not wait for the device.
        if model.training and torch.is_grad_enabled():
            self._work.shared += record.counters["compact"]["shared_tokens"] - self._shared_before
            self._batches.append(_batch.noted(args, kwargs, output))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        synchronize(args.device)
        for batch in self._batches:
            self._work.add(batch, self._config, self._frozen, is_split=self._parallelism.sequence > 1)
        self._batches.clear()
        now = time.perf_counter()
        self._seconds, self._since = self._seconds + now - self._since, now

    def on_evaluate(self, *args: Any, **_: Any) -> None:
        self._since = time.perf_counter()

    on_save = on_evaluate

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs or not self._seconds or not self._peak:
            return
        tokens, flops, shared, ranks = _ranks.rates(self._work, self._seconds, self._parallelism)
        share = _peaks.mfu(flops, 1, peak_tflops=self._peak, devices=ranks * self._devices)
        figures = {"tokens_per_second": tokens, "mfu": share} | ({"shared_tokens": shared / tokens} if shared else {})
        logs.update(figures)
        state.log_history[-1].update(figures)  # Trainer has stored a copy already
        self._work, self._seconds = _batch.Work(), 0.0


def _calling_trainer() -> Any:
    """transformers tells a callback neither its trainer nor the other callbacks."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    return None


@contextlib.contextmanager
def _logging_first(callback: MFUCallback, handler: Any) -> Iterator[None]:
    """Trainer puts its loggers before the user's callbacks. Only `on_log` goes ahead, or their time would count."""
    first = TrainerCallback()
    first.on_log = callback.on_log
    handler.callbacks = [first, *handler.callbacks]  # a new list, since Trainer is going through the old one
    try:
        yield
    finally:
        handler.callbacks = [each for each in handler.callbacks if each is not first]


def _mostly_frozen(parameters: Iterable[Tensor]) -> bool:
    # ZeRO-3 leaves a parameter empty, and notes its size.
    return sum(getattr(p, "ds_numel", p.numel()) * (-1 if p.requires_grad else 1) for p in parameters) > 0
