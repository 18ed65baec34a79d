"""verl's and ms-swift's own patches for an NPU, before and after ours. The result is theirs, and all is fused."""

import contextlib
import gc
import sys

import family_models
import pytest
import torch
from other_patchers import SWIFT, VERL, apply_npu_patch, importable, losses, undone, warnings_in

import accel
import shared_batches
from accel._models import tiny_model
from accel._models._families import BY_TYPE
from helpers import assert_close, causes, kernel_calls, on_demand

pytestmark = pytest.mark.rig("ascend")
NPU = "npu:0"
in_either_order = pytest.mark.parametrize("ours_first", [True, False], ids=["accel first", "accel last"])
_BY_BOTH = ["qwen3_vl", "qwen3_vl_moe", "qwen3", "qwen3_moe", "qwen2", "qwen3_5", "qwen3_5_moe"]
CASES = [
    on_demand(
        library,
        model_type,
        unless=(library, model_type) == (VERL, "qwen3_vl"),
        id=f"{library.partition('.')[0]}-{model_type}",
    )
    for library, model_types in [(VERL, [*_BY_BOTH, "qwen2_5_vl"]), (SWIFT, _BY_BOTH)]
    for model_type in model_types
]
by_each = pytest.mark.parametrize("library", [VERL, on_demand(SWIFT)], ids=["verl", "ms-swift"])


@pytest.fixture
def patcher(tmp_path, monkeypatch):
    """Gives what applies a library's patch, perhaps from an edited copy."""
    # The rig models these in bf16 alone, where a router's ties would hide a small error.
    monkeypatch.setattr("rigs.ascend_operators._require_moe", lambda *tensors: None)
    # verl passes halves of tensors, which is more than accel's own kernel asks of the operator.
    grouped = sys.modules["rigs.ascend_operators"].npu_grouped_matmul

    def in_any_layout(xs, weights, **options):
        x = xs[0].T.contiguous().T if options["group_type"] else xs[0].contiguous()
        return grouped([x], [weights[0].contiguous()], **options)

    monkeypatch.setattr("rigs.ascend_operators.npu_grouped_matmul", in_any_layout)
    with contextlib.ExitStack() as stack:

        def prepare(library, edit=None):
            stack.enter_context(undone())
            stack.enter_context(importable(library, tmp_path, edit))
            return lambda: apply_npu_patch(library)

        yield prepare


def with_and_without(patch, ours_first, run, **options):
    """What `run` gives under both patches, the calls that accel's kernels served, and what it gives under theirs."""
    if not ours_first:
        patch()
        gc.collect()
    accel.patch_all(**options)
    patch() if ours_first else None
    with kernel_calls("npu") as calls:
        ours = run()
    status, lost = accel.status(), losses()
    accel.unpatch_all()
    with kernel_calls("npu") as calls_afterwards:
        theirs = run()
    assert not calls_afterwards
    return ours, theirs, calls, status, lost


def build(model_type="qwen3_vl"):
    return family_models.build(model_type).to(NPU)


@in_either_order
@pytest.mark.parametrize(("library", "model_type"), CASES)
def test_all_is_fused_as_without_their_patch(patcher, caplog, library, model_type, ours_first):
    def run():
        return tiny_model.train_and_generate(build(model_type), family_models.batch(model_type, NPU))

    patch = patcher(library)
    accel.patch_all()
    with kernel_calls("npu") as alone:
        run()
    lost_alone = losses()
    accel.unpatch_all()
    ours, theirs, calls, status, lost = with_and_without(patch, ours_first, run, strict=True)
    assert_close(ours, theirs, 1e-4)
    assert (lost, warnings_in(caplog)) == (lost_alone, [])
    assert status.decoding.eager_steps == 2
    if library == SWIFT and BY_TYPE[model_type].zero_centred:  # its norm makes no fp32 copies, so it stays
        del calls["rms_norm"], alone["rms_norm"]
    assert calls == alone


@in_either_order
@pytest.mark.parametrize(("library", "model_type"), CASES)
def test_compact(patcher, library, model_type, ours_first):
    batch, has_images = shared_batches.batch_of(shared_batches.GROUP, device=NPU), bool(BY_TYPE[model_type].vision)
    if not has_images:
        batch = {name: batch[name] for name in ("input_ids", "attention_mask")}

    def run():
        return shared_batches.step(build(model_type), batch)

    ours, theirs, _, status, _ = with_and_without(patcher(library), ours_first, run, compact=True, strict=True)
    assert_close(ours, theirs, 1e-4)
    assert status.compact.shared_tokens
    assert bool(status.compact.shared_patches) == has_images


@pytest.mark.on_demand
@by_each
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_steps_are_replayed(patcher, library, model_type):
    def run():
        inputs = family_models.batch(model_type, NPU)
        return build(model_type).generate(**inputs, min_new_tokens=14, max_new_tokens=14, do_sample=False).cpu()

    ours, theirs, _, status, _ = with_and_without(patcher(library), False, run, strict=True)
    assert torch.equal(ours, theirs)
    assert status.decoding.replayed_steps


def dtypes_and_values(model, model_type, autocast):
    with torch.autocast("npu", torch.bfloat16, autocast), torch.no_grad():
        inputs = family_models.batch(model_type, NPU)
        states = model(**inputs, output_hidden_states=True).hidden_states
        return [each[inputs["attention_mask"].bool()] for each in states]


@by_each
def test_theirs_runs_where_the_dtypes_differ(patcher, library):
    """With fp32 weights under autocast, stock widens q and k, and so does verl. ms-swift does not."""
    seen = []

    def run():
        model = build()
        model.get_decoder().layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0].dtype))
        return dtypes_and_values(model, "qwen3_vl", autocast=True)

    ours, theirs, calls, _, lost = with_and_without(patcher(library), True, run)
    assert_close(ours, theirs, 2e-2)
    assert seen[0] == seen[1]
    assert {("text_norm", "dtype"), ("text_norm_rotary", "dtype")} <= lost
    assert calls["linear_swiglu"]


def test_verls_norm_still_narrows_its_input(patcher):
    patcher(VERL)()
    accel.patch_all(strict=True)
    layer, seen = build().bfloat16().get_decoder().layers[0], []
    layer.mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0].dtype))
    x, table = torch.ones(1, 3, layer.hidden_size, device=NPU), torch.ones(1, 3, layer.self_attn.head_dim, device=NPU)
    assert layer.input_layernorm(x).dtype == torch.bfloat16
    layer(x, position_embeddings=(table.bfloat16(), table.bfloat16()))
    assert seen == [torch.bfloat16]
    assert causes("text_add_norm") == {"dtype"}


@pytest.mark.on_demand
@pytest.mark.parametrize("training", [True, False])
def test_verls_experts_in_bf16_under_autocast(patcher, training):
    """As its engine calls them. Outside training their result is in fp32."""

    def run():
        block = build("qwen3_vl_moe").bfloat16().train(training).get_decoder().layers[-1].mlp
        x = torch.randn(2, 5, block.hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16().to(NPU)
        with torch.autocast("npu", torch.bfloat16):
            return block(x)

    ours, theirs, calls, _, _ = with_and_without(patcher(VERL), True, run)
    assert_close(ours, theirs, 2e-2)
    assert calls["experts"] == 1


@by_each
def test_their_mlp_still_ignores_the_activation(patcher, library):
    def run():
        mlp = build().get_decoder().layers[0].mlp
        mlp.act_fn = torch.nn.ReLU()
        return mlp(torch.ones(3, mlp.hidden_size, device=NPU))

    ours, theirs, calls, _, _ = with_and_without(patcher(library), True, run)
    assert_close(ours, theirs)
    assert calls == {"linear_swiglu": 1}


@pytest.mark.on_demand
@in_either_order
def test_a_model_from_before_their_classes_is_still_fused(patcher, ours_first):
    patch, model = patcher(SWIFT), build()

    def run():
        return tiny_model.train(model, family_models.batch("qwen3_vl", NPU))

    ours, theirs, calls, _, lost = with_and_without(patch, ours_first, run, strict=True)
    assert_close(ours, theirs, 1e-4)
    assert (calls["rms_norm"], calls["add_rms_norm"], lost) == (3, 2, set())


@pytest.mark.on_demand
@pytest.mark.parametrize("library", [VERL, SWIFT], ids=["verl", "ms-swift"])
def test_a_layer_compiles_whole(patcher, library):
    def run():
        layer = build().get_decoder().layers[0]
        x = torch.linspace(-1, 1, 3 * layer.hidden_size).view(1, 3, -1).to(NPU)
        table = torch.ones(1, 3, layer.self_attn.head_dim, device=NPU)
        if not compiled:  # the first run, which is accel's
            compiled.append(layer := torch.compile(layer, backend="eager", fullgraph=True))
        with torch.no_grad():
            return layer(x, position_embeddings=(table, table))

    compiled = []
    ours, theirs, *_ = with_and_without(patcher(library), True, run)
    assert_close(ours, theirs, 1e-4)


EDITS = {
    "verl's norm": (VERL, "qwen3_vl", "(x, self.weight, eps", "(x, 2 * self.weight, eps"),
    "verl's MLP": (VERL, "qwen3_vl", "self.gate_proj(hidden_state),", "self.gate_proj(hidden_state.flip(-2)),"),
    "verl's rotary": (VERL, "qwen3_vl_moe", "npu_rotary_mul(k, cos, sin)", "npu_rotary_mul(k, cos, -sin)"),
    "a backward of verl's": (VERL, "qwen3_vl_moe", "return dx, dw, None", "return dx, 2 * dw, None"),
    "ms-swift's norm": (SWIFT, "qwen3_vl", "(hidden_states, self.weight, ", "(hidden_states, 2 * self.weight, "),
    "ms-swift's rotary": (SWIFT, "qwen3_vl", "npu_rotary_mul(k, cos, sin)", "npu_rotary_mul(k, cos, -sin)"),
    "a helper of ms-swift's": (SWIFT, "qwen3_vl_moe", "return gate_up_weight, down", "return gate_up_weight, 2 * down"),
}


@pytest.mark.on_demand
@in_either_order
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_left_alone(patcher, edit, ours_first):
    library, model_type, *change = EDITS[edit]

    def run():
        return shared_batches.step(build(model_type), shared_batches.batch_of(shared_batches.GROUP, device=NPU))

    ours, theirs, _, status, lost = with_and_without(patcher(library, change), ours_first, run, compact=True)
    assert_close(ours, theirs, 1e-4)
    assert ("compact", "replaced") in lost
    assert not status.compact.shared_tokens
