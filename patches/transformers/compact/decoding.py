"""What `compact` does for the steps of `generate`, beyond leaving finished rows out of them."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import Superseded, current, is_on
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.generate.call import Generation
from accel.patches.transformers.generate.guards import why_not_the_callers
from accel.patches.transformers.generate.prompts import Prompts, find_groups
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.module_guards import why_noisy, why_not_known
from accel.plugin import Refusal, is_offered, note_refusal, rewrite

_COPIES = Refusal(
    "absent",
    "decoding attention",
    "has no kernel for shared prompts on this device, so each sequence keeps its own copy in the KV cache",
)


def keep_prompts(cache: Any, layout: Layout) -> None:
    """After a compact prefill, for later calls under `reuse`."""
    call = current(Generation)
    if call and cache is call.cache and call.reusing and (prefill := call.reusing.prefill):
        prefill.count(0)
        prefill.keep(cache, prefill.length, layout.nodes.view(layout.shape))


def share_prompts(model: Any, cache: Any, layout: Layout) -> bool:
    """After a compact prefill: whether the call of `generate` has taken over the cache with its compact tokens."""
    call, is_by_row = current(Generation), len(layout.lengths) == layout.shape[0]
    if call is None or call.refusal or cache is not call.cache or torch.is_grad_enabled() or not is_by_row:
        return False
    if not is_on("generate"):
        return False
    groups, device = find_groups(layout.lengths, layout.parents, layout.shared), layout.nodes.device
    if not any(group.saved for group in groups) or why_not_the_callers(model):  # whose steps are left to stock
        return False
    if note_refusal("compact", None if is_offered("shared_decode_attention", device) else _COPIES):
        return False
    call.share_prompts(Prompts(groups, layout.real, layout.nodes.view(layout.shape)))
    return True


def _running_rows(head: Any, hidden: Tensor) -> Tensor:
    """Of the hidden states that a step has just made."""
    call = current(Generation)
    if not (call and call.folded and call.output and len(call.folded.rows) < call.folded.batch_size):
        return hidden
    states = call.output.last_hidden_state
    is_the_steps = hidden.shape == states.shape and hidden.data_ptr() == states.data_ptr()
    if not is_the_steps or note_refusal("compact", why_not_known(head, "reshape") or why_noisy(head)):
        return hidden
    call.scores_fewer_rows = True
    return call.folded.narrow(hidden)


def _all_rows(logits: Tensor) -> Tensor:
    call = current(Generation)
    if not (call and call.folded and call.scores_fewer_rows):
        return logits
    call.scores_fewer_rows = False
    return call.folded.widen(logits)


def score_running_rows(model: Modeling) -> None:
    """The LM head is a fifth of a small model's step."""
    path = model.forward("head")
    # With the loss, since `fused_loss` takes these statements as one.
    heads = "logits = self.lm_head(hidden_states)", "logits = self.lm_head(hidden_states[:, slice_indices, :])"
    pattern = [f"{head}\nloss = None\nif labels is not None:\n    ..." for head in heads]
    around = partial(rewrite, model.module, path, pattern=pattern, optional=True)
    with suppress(Superseded):
        around(template="...\nlogits = all_rows(logits)", helpers={"all_rows": _all_rows})
        template = "hidden_states = running_rows(self.lm_head, hidden_states)\n..."
        around(template=template, helpers={"running_rows": _running_rows})
