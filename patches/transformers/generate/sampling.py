"""Sampling with stock's scores, tokens and random state, in less time.

After top-k, transformers' filters still work on the whole vocabulary, which top-p sorts. On a CPU, `multinomial` also
takes a logarithm for each token, one at a time. This can go once they no longer do.
"""

import math
import sys
from collections.abc import Sequence
from itertools import takewhile
from types import ModuleType
from typing import Any

import torch
from torch import _VF, Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import Draws, Probe, Results, SkippedCode, assign, can_read
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.generate import top_k
from accel.plugin import Patch, Refusal, is_plain, note_refusal, recognise, splice

_LOOP = "GenerationMixin._sample"
_TOP_K, _TOP_P, _MIN_P, _EPSILON = (f"{name}LogitsWarper" for name in ("TopK", "TopP", "MinP", "Epsilon"))
_KNOWN = {
    "LogitsProcessorList": FINGERPRINTS["LogitsProcessorList.__call__"],
    _TOP_K: FINGERPRINTS["TopKLogitsWarper.__call__"],
    _TOP_P: FINGERPRINTS["TopPLogitsWarper.__call__"],
    _MIN_P: FINGERPRINTS["MinPLogitsWarper.__call__"],
    _EPSILON: FINGERPRINTS["EpsilonLogitsWarper.__call__"],
}
# An estimate: with fewer sequences, an accelerator sorts in less time than the host needs for the further launches.
FEWEST_ROWS = 4
_in_force: dict[str, Any] = {}  # for a loop of accel's own
_FEW_ROWS = Refusal("no gain", "the batch", f"has fewer than {FEWEST_ROWS} sequences")
_ODD_SCORES = Refusal("unsupported", "the scores", "are not a plain, contiguous fp32 matrix without gradients")


def _why_not_the_scores(scores: Any) -> Refusal | None:
    is_matrix = can_read(scores) and is_plain(scores) and scores.dim() == 2 and scores.numel() > 0
    is_usual = is_matrix and scores.dtype == torch.float32 and scores.is_contiguous() and not scores.requires_grad
    return None if is_usual else _ODD_SCORES


class Filters:
    """Calls a list of logits processors, and takes each top-k together with the filters that follow it.

    Typical and eta sampling are not among those: their sums would round differently on fewer columns.
    """

    def __init__(self, module: Any) -> None:
        self.stock_list = module.LogitsProcessorList
        self._top_k, self._top_p, self._min_p = (getattr(module, name) for name in (_TOP_K, _TOP_P, _MIN_P))
        self._later = self._top_p, self._min_p, getattr(module, _EPSILON)
        self._code = {kind: SkippedCode("transformers", (kind, "__call__")) for kind in (self._top_k, *self._later)}
        self._probe = Probe("top-p after top-k", self._both_ways)

    def has_top_k(self, processors: Any) -> bool:
        return (
            not is_dynamo_compiling() and type(processors) is self.stock_list and self._top_k in map(type, processors)
        )

    def __call__(self, processors: list[Any], input_ids: Tensor, scores: Any) -> Any:
        done = 0
        while done < len(processors):  # each is looked at when its turn comes, since one may change the next
            if filters := self._fusible(processors[done:], scores):
                scores = self._filter(filters, input_ids, scores)
            else:
                scores = self.stock_list([processors[done]])(input_ids, scores)
            done += len(filters) or 1
        return scores

    def _fusible(self, processors: Sequence[Any], scores: Any) -> list[Any]:
        """Those at the start that can run together, if any."""
        first, *rest = processors
        if type(first) is not self._top_k or note_refusal("sampling", _why_not_the_scores(scores)):
            return []
        if scores.is_cpu:
            later = list(takewhile(lambda each: type(each) in self._later and self._is_stock(each), rest))
            fits = self._is_stock(first) and top_k.is_narrower(scores.shape[1], first.top_k)
        else:  # where top-p alone gains, since it sorts
            later = [each for each in rest[:1] if type(each) is self._top_p and self._is_stock(each)]
            fits = bool(later) and self._is_stock(first) and first.top_k < scores.shape[1]
            fits = fits and not note_refusal("sampling", _FEW_ROWS if len(scores) < FEWEST_ROWS else None)
        if not fits or note_refusal("sampling", self._probe.why_not(scores.device, scores.shape[1], scores.shape[1])):
            return []
        return [first, *later]

    def _is_stock(self, processor: Any) -> bool:
        refusal = self._code[type(processor)].why_not_stock(processor) or self._why_not_the_settings(processor)
        return not note_refusal("sampling", refusal)

    def _why_not_the_settings(self, processor: Any) -> Refusal | None:
        kind = type(processor)
        is_usual = all(type(value) in (int, float) for value in vars(processor).values())
        is_usual = is_usual and processor.filter_value == -math.inf
        if kind is self._top_k:
            is_usual = is_usual and type(processor.top_k) is int and processor.top_k > 0
        else:  # or stock would choose among ties which ones to keep, in an order of its own
            is_usual = is_usual and processor.min_tokens_to_keep == 1
            is_usual = is_usual and (kind is not self._min_p or processor.min_p <= 1)
        return (
            None
            if is_usual
            else Refusal(
                "unsupported",
                kind.__name__,
                "has unusual settings, such as a custom filter_value or min_tokens_to_keep",
            )
        )

    def _filter(self, filters: Sequence[Any], input_ids: Any, scores: Tensor) -> Tensor:
        if scores.is_cpu:
            return top_k.on_the_best(filters, input_ids, scores, filters[0].top_k)
        return top_k.top_k_then_top_p(scores, filters[0].top_k, filters[1].top_p)

    def _both_ways(self, draws: Draws, width: int) -> tuple[Results, Results]:
        """PyTorch promises neither the order in which softmax adds, nor that in which it sorts ties."""
        k = max(1, min(100, width // top_k.BLOCK // 2))
        filters = self._top_k(k), self._top_p(0.618)
        if draws.device.type == "cpu":
            scores = draws.constants(16, width)  # another order of adding shows in about one row of four
            kept, columns = filters[0](None, scores), top_k.columns_of_the_best(scores, k)
            return _what_filters_read(kept.gather(1, columns), k), _what_filters_read(kept, k)
        scores = draws.constants(4, width)
        scores[0, width // 2] = math.nan
        scores[1] = scores[1].round()
        scores[2] = scores[2].clamp(max=1)
        scores[3] = scores[3] * 0  # which all tie, and differ in sign
        ours, stocks = self._filter(filters, None, scores), filters[1](None, filters[0](None, scores))
        return {"what is kept": ours == -math.inf}, {"what is kept": stocks == -math.inf}


def _what_filters_read(scores: Tensor, k: int) -> Results:
    """Of the k best. Floats are given as their bits, to be compared exactly."""
    best = scores.topk(k)
    ordered = _VF.cat([scores.new_full((len(scores), scores.shape[1] - k), -math.inf), best.values.flip(-1)], 1)
    return {
        "softmax": scores.softmax(-1).gather(1, best.indices).view(torch.int32),
        "the running sum": ordered.softmax(-1).cumsum(-1)[:, -k:].view(torch.int32),
    }


def _filter_the_best(module: ModuleType) -> None:
    processors = sys.modules["transformers.generation.logits_process"]
    for name, fingerprints in _KNOWN.items():
        recognise(processors, f"{name}.__call__", fingerprints)
    filters = Filters(processors)
    assign(_in_force, "filters", filters)
    splice(
        module,
        _LOOP,
        pattern="SCORES = logits_processor(input_ids, LOGITS)",
        also_skips=[(filters.stock_list, "__call__")],
        guard="filters.has_top_k(logits_processor)",
        fused="SCORES = filters(logits_processor, input_ids, LOGITS)",
        helpers={"filters": filters},
    )


def draw(probs: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """`multinomial` picks the largest probability over an exponential draw, which it makes from a uniform one in fp64.

    This makes the same uniform draws. It converts them in vectorised operators, and only in blocks that can win.
    """
    tops = probs.amax(-1)
    if not (probs.amin() >= 0 and tops.amin() > 0 and tops.amax() < math.inf):
        return _VF.multinomial(probs, 1, generator=generator).squeeze(1)  # which raises
    uniform = probs.new_empty(probs.shape, dtype=torch.float64).uniform_(generator=generator)
    peaks = top_k.peaks_of(probs)
    blocks = int((peaks > 0).sum(-1).max())
    if not top_k.is_narrower(probs.shape[1], blocks):
        return _winners(probs, uniform)
    columns = top_k.columns_of(peaks, blocks, probs.shape[1])
    return columns.gather(1, _winners(probs.gather(1, columns), uniform.gather(1, columns))[:, None]).squeeze(1)


def _winners(probs: Tensor, uniform: Tensor) -> Tensor:
    exponential = uniform.neg_().log1p_().float().neg_()
    return _VF.div(probs, exponential, out=exponential).argmax(-1)


def _both_draws(draws: Draws) -> tuple[Results, Results]:
    probs = draws.constants(16, 4099).softmax(-1)
    ours, stocks = (torch.Generator().manual_seed(0) for _ in range(2))
    return (
        {"the token": draw(probs, ours), "the random state": ours.get_state()},
        {"the token": _VF.multinomial(probs, 1, generator=stocks).squeeze(1), "the random state": stocks.get_state()},
    )


def _draw_on_a_cpu(module: ModuleType) -> None:
    probe = Probe("torch.multinomial", _both_draws)
    assign(_in_force, "probe", probe)
    splice(
        module,
        _LOOP,
        pattern="TOKENS = torch.multinomial(PROBS, num_samples=1).squeeze(1)",
        guard="PROBS.is_cpu",
        refuses="why_not_drawn(PROBS)",
        fused="TOKENS = draw(PROBS)",
        helpers={
            "why_not_drawn": lambda probs: _why_not_the_scores(probs) or probe.why_not(probs.device, None),
            "draw": draw,
        },
    )


def process(processors: Any, input_ids: Tensor, scores: Tensor) -> Any:
    """Calls a list of logits processors as the patched loop does."""
    filters = _in_force.get("filters")
    if filters and filters.has_top_k(processors):
        return filters(processors, input_ids, scores)
    return processors(input_ids, scores)


def sample(scores: Tensor) -> Tensor:
    """A token for each row, as the patched loop draws it."""
    probs, probe = scores.softmax(-1), _in_force.get("probe")
    if probe and probs.is_cpu and not (_why_not_the_scores(probs) or probe.why_not(probs.device, None)):
        return draw(probs)
    return torch.multinomial(probs, num_samples=1).squeeze(1)


PATCHES = [Patch("sampling", GENERATION, each) for each in (_filter_the_best, _draw_on_a_cpu)]
