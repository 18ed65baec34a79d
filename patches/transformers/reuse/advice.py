"""What `reuse=True` would have saved on the latest calls. Nothing is computed until `status()` asks."""

import collections
from typing import Any

from torch import Tensor

from accel._internal import HARMLESS, Status, can_read, is_on, record
from accel.patches.transformers.reuse.tokens import common_length

_CALLS, _ROWS = 16, 8
_WORTH_IT = 0.3  # of the images, or of the tokens
_LEAST_IMAGES, _LEAST_TOKENS = 2, 256


def note_prompts(model: Any, input_ids: Tensor, mask: Any) -> None:
    """Those of a call of `generate` that `reuse` could have served. In training, the next step outdates their cache."""
    if not model.training and can_read(input_ids) and (mask is None or mask.shape == input_ids.shape):
        media = [getattr(model.config, f"{kind}_token_id", None) or -1 for kind in ("image", "video")]
        record.kept.setdefault("reuse", collections.deque(maxlen=_CALLS)).append((id(model), input_ids, mask, media))


def advise(status: Status) -> str:
    if is_on("reuse"):
        reason = next((f.reason for f in status.fallbacks if f.name == "reuse" and f.cause not in HARMLESS), "")
        return reason and f"reuse=True saved less than it could, since {reason}."
    if not any(patch.name == "reuse" and patch.cause == "not asked for" for patch in status.patches):
        return ""
    images, repeats = (record.counters["processor"][name] for name in ("images", "seen_again"))
    found = []
    if have_images_repeated := repeats >= max(_LEAST_IMAGES, _WORTH_IT * images):
        found.append(f"{repeats / images:.0%} of the images had been processed before")
    repeated, tokens = _repeated_tokens(have_images_repeated)
    if repeated >= max(_LEAST_TOKENS, _WORTH_IT * tokens):
        found.append(f"{repeated / tokens:.0%} of the latest prompt tokens repeated the prefix of an earlier call")
    return f"{' and '.join(found)}. reuse=True would keep that work between calls." if found else ""


def _repeated_tokens(have_images_repeated: bool) -> tuple[int, int]:
    """And all tokens. The ids of two images are equal, so they count only if the processor has seen repeats."""
    earlier: dict[int, list[Tensor]] = collections.defaultdict(list)
    repeated = tokens = 0
    for model, input_ids, mask, media in list(record.kept.get("reuse", ())):
        rows = list(input_ids[:_ROWS].cpu())
        if mask is not None:
            rows = [row[real != 0] for row, real in zip(rows, mask.cpu(), strict=False)]
        for row in rows:
            comparable = row if have_images_repeated else row[((row == media[0]) | (row == media[1])).cumsum(0) == 0]
            repeated += max((common_length(comparable[:, None], other[:, None]) for other in earlier[model]), default=0)
            tokens += len(row)
        earlier[model] += rows
    return repeated, tokens
