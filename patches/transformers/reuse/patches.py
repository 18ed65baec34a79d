"""The patches of `reuse`. Those of `generate` call into it, and the processors have their own."""

import ast
from typing import Any

from accel._internal import FAMILIES, assign, calls, can_read, current, definition, locate
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.modeling import Modeling, not_covered, per_family
from accel.patches.transformers.packing.attention import attend_by_sample
from accel.patches.transformers.reuse import advice, call, features, memory
from accel.patches.transformers.reuse.state import look_at_other_threads
from accel.plugin import Refusal, Unavailable, rewrite


def _resume_prefills(model: Modeling) -> None:
    if model.family.recurrent:
        _require_continuing_states(model)
    attend_by_sample(model)
    assign(call.guards, model.kind("text_model"), call.PrefixGuard(model))


def _require_continuing_states(model: Modeling) -> None:
    """In early releases, a delta net starts anew whenever it is given several tokens."""
    path = model.forward("delta_net")
    keywords = [keyword for each in calls(definition(locate(model.module, path))) for keyword in each.keywords]
    states = [keyword.value for keyword in keywords if keyword.arg == "initial_state"]
    if not states or any(isinstance(state, ast.Constant) for state in states):
        raise Unavailable(
            Refusal(
                "absent", path, "cannot continue from a cached state with more than one token (upgrade transformers)"
            )
        )


def _on_entry(model: Any, input_ids: Any, inputs_embeds: Any) -> None:
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    if can_read(tokens) and tokens.dim() > 1 and current(Step) is None:
        look_at_other_threads()
        memory.make_room_for_text(model, tokens)


def _watch_the_text_model(model: Modeling) -> None:
    template = "on_entry(self, input_ids, inputs_embeds)\n..."
    rewrite(model.module, model.forward("text_model"), template=template, helpers={"on_entry": _on_entry})


_SETTINGS: dict[str, Any] = {"opt_in": True, "advice": advice.advise}
PATCHES = [
    *per_family(
        "reuse", features.encode_only_new_images, parts=["tower"], ops=("digest",), label="checksums", **_SETTINGS
    ),
    *per_family("reuse", _resume_prefills, _watch_the_text_model, ops=("digest", "prefix_attention"), **_SETTINGS),
    *not_covered("reuse", FAMILIES),
]
