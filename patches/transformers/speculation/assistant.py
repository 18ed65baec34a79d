"""A smaller model with the same vocabulary as the drafter. It encodes the images with its own vision encoder."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from accel.patches.transformers.generate.guards import decoder_of, guard_of
from accel.patches.transformers.speculation.drafter import Autoregressive, Prompt
from accel.patches.transformers.speculation.runner import Runner, why_not_a_runner
from accel.plugin import Refusal, Unavailable

_MEDIA = (
    *("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "mm_token_type_ids"),
    *("second_per_grid_ts", "video_second_per_grid", "input_features", "feature_attention_mask"),
)
# Whatever its own generation config says, its prefill draws nothing and has no drafter.
_ONE_GREEDY_TOKEN = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_ONE_GREEDY_TOKEN |= {"use_cache": True, "cache_implementation": None, "prompt_lookup_num_tokens": None}  # type: ignore[dict-item]


class Assistant(Autoregressive):
    """`given` has the call's keywords, with its pixels. Raises `Unavailable` for a model that is not covered."""

    def __init__(self, assistant: Any, target: Any, most: int, given: Mapping[str, Any], copies: int) -> None:
        self.most, self._copies = most, copies
        text = decoder_of(assistant)
        if text.config.vocab_size != target.config.get_text_config().vocab_size:
            raise Unavailable(
                Refusal("unsupported", "the assistant", "has a different vocabulary size from the main model")
            )
        cache = sys.modules["transformers.cache_utils"].DynamicCache(config=text.config)
        if refusal := why_not_a_runner(assistant, cache, {}):
            raise Unavailable(refusal._replace(predicate=f"{refusal.predicate}, in the assistant model"))
        self._runner = Runner(assistant, cache)
        forward = getattr(assistant, "get_base_model", lambda: assistant)().forward
        names = inspect.signature(forward).parameters.keys() & _MEDIA
        self._media = {name: given[name] for name in names if given.get(name) is not None}

    def start(self, prompt: Prompt) -> None:
        runner, assistant = self._runner, self._runner.owner
        mask = None if prompt.mask is None else prompt.mask[:, -prompt.input_ids.shape[1] :]
        rows = {"input_ids": prompt.input_ids, "attention_mask": mask}
        inputs = {name: value[:: self._copies] for name, value in rows.items() if value is not None} | self._media
        inputs = {name: t.to(assistant.device) if isinstance(t, Tensor) else t for name, t in inputs.items()}
        guard = guard_of(decoder_of(assistant))
        assert guard
        inputs[guard.cache_name] = runner.cache
        runner.prefill(lambda: assistant.generate(**inputs, **_ONE_GREEDY_TOKEN))
        if self._copies > 1:
            runner.repeat_rows(self._copies)
        runner.begin_steps(self.most + 1, prompt.may_change)
        self.decoder = runner.decoder

    def step(self, input_ids: Tensor, hidden: Tensor | None) -> Tensor:
        return self._runner.logits(input_ids)

    def logits(self, result: Tensor) -> Tensor:
        return result
