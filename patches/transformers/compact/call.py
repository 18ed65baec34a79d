"""A call of the text model on compact tokens, whose outputs get the batch's shape again."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from accel.patches.transformers.caches import CACHE_NAMES, cache_in
from accel.patches.transformers.compact.decoding import keep_prompts, share_prompts
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.compact.outputs import Name, Outputs
from accel.patches.transformers.compact.returned import Returned
from accel.patches.transformers.compact.rows import gather
from accel.patches.transformers.compact.samples import MARKS
from accel.patches.transformers.packing.mask import PackedMask, Tree, spare
from accel.patches.transformers.packing.split import Split


@dataclass(frozen=True)
class Compacted:
    model: Any
    inputs: dict[str, Any]
    positions: Tensor
    layout: Layout
    recurrent: bool
    features: list[Tensor]
    """Those that the caller gets back, and whose gradients the layout would mix."""
    split: Split | None

    def run(self) -> Any:
        tensors, returned = _differentiable(self.inputs), None
        if self.features:
            returned = self._returned()
            tensors = returned.made_from(self.features, tensors)
        output = self.model(**self._compact_inputs(*tensors))
        if self.split:  # the tokens of this rank's slice may have been computed on any rank
            hidden = self.split.whole(output.last_hidden_state[0], 0)
            output.last_hidden_state = gather(hidden, self.split.mine(self.layout.shown, 0))[None]
            return output
        keep_prompts(cache_in(self.inputs), self.layout)
        outputs = Outputs(output, with_the_cache=not share_prompts(self.model, cache_in(self.inputs), self.layout))
        if outputs.count_with_gradients() > 1:
            returned = returned or self._returned()
        spread = partial(_spread_for, self.layout)
        outputs.replace(returned.linking(outputs.tensors, spread) if returned else spread)
        return output

    def _compact_inputs(self, embeds: Tensor | None = None, *levels: Tensor) -> dict[str, Any]:
        inputs, layout = {name: value for name, value in self.inputs.items() if name not in MARKS}, self.layout
        # A delta net is given a whole row for each sample.
        mask = PackedMask(Tree(layout.by_sample() if self.recurrent else layout, layout.kept.device, self.split))
        inputs["attention_mask"] = dict.fromkeys(self.model.config.layer_types, mask) if self.recurrent else mask
        inputs["position_ids"] = layout.compact(self.positions, self.positions.dim() - 2)
        if embeds is None:
            inputs["input_ids"] = layout.compact(inputs["input_ids"])
        else:
            inputs["inputs_embeds"] = layout.compact(embeds)
        if "cache_position" in inputs:
            inputs["cache_position"] = None
        if inputs.get("visual_pos_masks") is not None:
            inputs["visual_pos_masks"] = layout.compact(inputs["visual_pos_masks"])
            inputs["deepstack_visual_embeds"] = [t.index_select(0, layout.kept_visual.to(t.device)) for t in levels]
        if self.split and not self.split.slices_on_entry(self.model):
            inputs |= {name: self.split.mine(inputs[name], -1) for name in ("input_ids", "position_ids")}
        return inputs | spare(mask)

    def _returned(self) -> Returned:
        given = ("inputs_embeds", "deepstack_visual_embeds", *CACHE_NAMES)
        options = {name: value for name, value in self.inputs.items() if name not in given}
        if cache_in(self.inputs) is not None:
            options["use_cache"] = True
        return Returned(self.model, _run_as_stock, options, _differentiable(self.inputs), self.layout.kept.device)


def _differentiable(inputs: dict[str, Any]) -> list[Tensor]:
    embeds = inputs.get("inputs_embeds")
    return [] if embeds is None else [embeds, *(inputs.get("deepstack_visual_embeds") or ())]


def _run_as_stock(
    model: Any, options: dict[str, Any], embeds: Tensor | None = None, *levels: Tensor
) -> dict[Name, Tensor]:
    deepstack = {"deepstack_visual_embeds": list(levels)} if levels else {}
    return Outputs(model(inputs_embeds=embeds, **deepstack, **options)).tensors


def _spread_for(layout: Layout, name: Name, tensor: Tensor) -> Tensor:
    field = name[0]
    if field in ("last_hidden_state", "hidden_states"):
        return layout.show(tensor[0])
    if field == "router_logits":
        return layout.show(tensor).flatten(0, 1)
    if field in ("keys", "values") and tensor.dim() == 4:
        return layout.show(tensor[0].transpose(0, 1)).transpose(1, 2).contiguous()
    return tensor  # a recurrent layer has had whole rows
