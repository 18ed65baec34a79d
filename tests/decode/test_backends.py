"""`generate` with each backend's kernels, and from a graph where the device has them."""

import family_models
import pytest
import torch

import accel
from accel._dispatch._accuracy import Error, relative_error
from accel._graph import graphs_for
from accel._models._building import transformers_release
from accel._models._families import FAMILIES
from generation import REPLAYED, TOKENS, decoding, follow, generate
from helpers import can_serve, fallbacks, kernel_calls, on_demand, slow_in_triton


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("qwen3_vl", marks=pytest.mark.cuda_ci),
        *(pytest.param(name, marks=slow_in_triton) for name in ("qwen3_vl_moe", "qwen3_5")),
        *(
            on_demand(f.model_type)
            for f in FAMILIES
            if "generate" in f.patches and not f.commands and f.model_type != "qwen3_5"
        ),
    ],
)
def test_images_and_video_on_each_backend(target, model_type):
    wide, batch = family_models.build(model_type), family_models.batch(model_type)
    truth = generate(wide.bfloat16().float(), batch)
    model = family_models.build(model_type).to(target.device, torch.bfloat16)
    batch = {name: t.to(target.device, torch.bfloat16 if t.is_floating_point() else None) for name, t in batch.items()}
    truth.sequences = truth.sequences.to(target.device)
    stock = generate(model, batch, **follow(truth))
    accel.patch_all(strict=True)
    with decoding() as totals, kernel_calls(target.backend) as calls:
        output = generate(model, batch, **follow(truth), disable_compile=True)

    # transformers 4 stores the experts transposed, and the CPU's kernel for those reads the routing on the host.
    reads_routing = target.backend == "cpu" and "moe" in model_type and transformers_release() < (5,)
    has_graph = graphs_for(model.device.type) and not reads_routing  # Triton's interpreter has none
    steps = (3, 1, REPLAYED) if has_graph else (TOKENS - 1, 0, 0)
    assert (totals.eager_steps, totals.captures, totals.replayed_steps) == steps, fallbacks()
    attended = family_models.attention_layers(model) * (totals.eager_steps + totals.captures)
    assert calls["decode_attention"] >= attended * can_serve("decode_attention", target.device)
    exact, ours, theirs = (torch.cat(each.logits).cpu() for each in (truth, output, stock))
    assert ours.isfinite().all()
    # Where two experts all but tie, rounding picks one. So an MoE is spared its worst token.
    tokens = (ours - exact).norm(dim=-1).argsort()[: -1 if "moe" in model_type else None]
    Error("logits", *(relative_error(each[tokens], exact[tokens]) for each in (ours, theirs))).require_no_worse()
