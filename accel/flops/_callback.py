import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed
from transformers import TrainerCallback

from accel._report._record import record
from accel._support._runtime import synchronize
from accel.flops import _peaks
from accel.flops._count import count

_INPUTS = (
    "attention_mask",
    "position_ids",
    "cu_seq_lens_q",
    "image_grid_thw",
    "video_grid_thw",
    "feature_attention_mask",
    "audio_feature_lengths",
    "labels",
    "shift_labels",
)
_TOWERS = {"frozen_vision": "visual", "frozen_audio": "audio_tower"}


class MFUCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `tokens_per_second` and `mfu` to `Trainer`'s logs, for all data-parallel ranks together.

    Padding is not work, nor are rows that the head skips, and time spent evaluating or saving is not counted.
    `peak_tflops` is that of one device; by default it is looked up, and an unknown device raises when training
    begins.

    The FLOPs are those of each sample on its own. Where `compact=True` has computed a shared token once, they exceed
    what the device did, and the log has `shared_tokens` too: the share of the tokens for which that is so.
    """

    def __init__(self, *, peak_tflops: float | None = None) -> None:
        if peak_tflops is not None and not peak_tflops > 0:
            raise ValueError(f"peak_tflops must be positive, not {peak_tflops}")
        self._peak = peak_tflops
        self._remove_hook: Callable[[], None] = lambda: None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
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
        self._batches: list[dict[str, Any]] = []
        self._tokens = self._flops = self._shared = 0
        self._seconds, self._since = 0.0, time.perf_counter()
        self._remove_hook()  # of a run that raised
        hooks = contextlib.ExitStack()
        hooks.enter_context(model.register_forward_pre_hook(self._note_start))
        hooks.enter_context(model.register_forward_hook(self._note_batch, with_kwargs=True))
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
            self._shared += record.counters["compact"]["shared_tokens"] - self._shared_before
            given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
            shape = next(t.shape[:2] for t in given if t is not None)
            self._batches.append(
                {"shape": shape, "logit_rows": _logit_rows(output), **{name: kwargs.get(name) for name in _INPUTS}}
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        synchronize(args.device)
        for batch in self._batches:
            lengths, images, videos = _lengths(batch), batch["image_grid_thw"], batch["video_grid_thw"]
            self._tokens += sum(lengths)
            self._flops += count(
                self._config,
                lengths,
                images,
                videos,
                audio_lengths=_clips(batch),
                labelled_tokens=_head_rows(batch, sum(lengths)),
                **self._frozen,
            ).total
        self._batches.clear()
        now = time.perf_counter()
        self._seconds, self._since = self._seconds + now - self._since, now

    def on_evaluate(self, *args: Any, **_: Any) -> None:
        self._since = time.perf_counter()

    on_save = on_evaluate

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs or not self._seconds or not self._peak:
            return
        rates, ranks = torch.tensor([n / self._seconds for n in (self._tokens, self._flops, self._shared)]), 1
        if distributed.is_available() and distributed.is_initialized():
            rates, ranks = rates.float().to(args.device), distributed.get_world_size()
            distributed.all_reduce(rates)
        tokens, flops, shared = rates.tolist()
        share = _peaks.mfu(flops, 1, peak_tflops=self._peak, devices=ranks * self._devices)
        figures = {"tokens_per_second": tokens, "mfu": share} | ({"shared_tokens": shared / tokens} if shared else {})
        logs.update(figures)
        state.log_history[-1].update(figures)  # Trainer has stored a copy already
        self._tokens, self._flops, self._shared, self._seconds = 0, 0, 0, 0.0


def _mostly_frozen(parameters: Iterable[Tensor]) -> bool:
    # ZeRO-3 leaves a parameter empty, and notes its size.
    return sum(getattr(p, "ds_numel", p.numel()) * (-1 if p.requires_grad else 1) for p in parameters) > 0


def _logit_rows(output: Any) -> Tensor | int | None:
    candidates = output[:2] if isinstance(output, tuple) else [getattr(output, "logits", None)]
    logits = next((t for t in candidates if isinstance(t, Tensor) and t.dim() > 1), None)
    if logits is None:
        return None
    # Under `token_logprobs` a row holds just a loss and an entropy, which are zero if it was skipped.
    return logits.shape[:-1].numel() if logits.shape[-1] > 2 else logits.detach()[..., 0].ne(0).sum()


def _head_rows(batch: dict[str, Any], tokens: int) -> int:
    """Those of the logits. A loss that builds none, whoever fused it, has need of the labelled rows alone."""
    rows, labels = batch["logit_rows"], batch["shift_labels"]
    if labels is None and batch["labels"] is not None:
        labels = batch["labels"][..., 1:]
    if rows is None:
        rows = tokens if labels is None else labels.ne(-100).sum()
    return min(tokens, int(rows))


def _clips(batch: dict[str, Any]) -> Any:
    mask = batch["feature_attention_mask"]
    return batch["audio_feature_lengths"] if mask is None else mask.bool().sum(-1)


def _lengths(batch: dict[str, Any]) -> list[int]:
    """Of the samples in a padded or a packed batch."""
    (rows, length), mask, positions = batch["shape"], batch["attention_mask"], batch["position_ids"]
    if batch["cu_seq_lens_q"] is not None:
        return list(batch["cu_seq_lens_q"].diff().tolist())
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return list(mask.bool().sum(1).tolist())
    # Packed samples restart a text counter, which is row 0 of four. The three mRoPE rows alone are no guide.
    if positions is not None and (positions.dim() == 2 or len(positions) == 4):
        counter = (positions if positions.dim() == 2 else positions[0]).cpu().expand(rows, length)
        starts = counter.diff(prepend=counter[:, :1]).ne(1).flatten().nonzero().flatten()
        return list(starts.diff(append=torch.tensor([rows * length])).tolist())
    return [length] * int(rows)
