"""A function of PyTorch's that is replaced changes a patched model only where it changes the stock one."""

import functools
import sys
from types import BuiltinFunctionType, FunctionType

import family_models
import pytest
import torch
from family_models import BY_TYPE
from torch import Tensor
from torch.nn import functional

import accel
from accel._loss import _head
from generation import generate, text_batch
from helpers import assert_close, kernel_calls, on_demand
from lora_models import adapted
from shared_batches import GROUP, batch_of, step

# A tensor's other methods move, view or add values, as operators do. Like those, they are not watched.
MATMULS = ("mm", "bmm", "matmul", "addmm", "addmm_", "baddbmm", "baddbmm_")


def is_accels(frame):
    return frame.f_globals.get("__name__", "").startswith("accel.")


def called_by_accel(work):
    """Each public owner and name of a function that accel's own code calls, by whichever name it has reached it."""
    names = set()

    def note(frame, event, builtin):
        if event == "c_call" and is_accels(frame):
            names.add(builtin.__name__)
        elif event == "call" and frame.f_back and is_accels(frame.f_back) and not is_accels(frame):
            names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    places = [(owner, name) for owner in (torch, functional) for name in sorted(names) if not name.startswith("_")]
    functions = [place for place in places if type(vars(place[0]).get(place[1])) in (FunctionType, BuiltinFunctionType)]
    return functions + [(Tensor, name) for name in MATMULS if name in names]


def with_larger_results(work, owner, name):
    """The replacement is for the model and for accel, and not for PyTorch itself or a rig."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def replacement(*args, **options):
        result, caller = function(*args, **options), sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(("accel.", "transformers.", "peft.", "torch.nn.")) and type(result) is Tensor:
            is_in_place = "out" in options or name.endswith("_")
            if result.is_floating_point():
                return result.mul_(1.25) if is_in_place else result * 1.25
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        return work()


def workload(model_type, with_adapters, device):
    model, batch = family_models.build(model_type), family_models.batch(model_type, device)
    model = (adapted(model, lora_dropout=0.1) if with_adapters else model).to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def work():
        torch.manual_seed(0)
        loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
        found = [each for each in torch.autograd.grad(loss, trained, allow_unused=True) if each is not None]
        return torch.cat([loss.detach().view(1), *(each.flatten() for each in found)])

    return work


@pytest.mark.on_demand(rig="triton")
@pytest.mark.on_demand(rig="cuda")
@pytest.mark.on_demand(rig="ascend")
@pytest.mark.parametrize(
    ("model_type", "with_adapters"),
    [("qwen3_vl", True), *(on_demand(name, False, unless=name == "qwen3_moe") for name in BY_TYPE)],
)
def test_each_function_that_a_fusion_adds_can_be_replaced(target, monkeypatch, model_type, with_adapters):
    """Which they are is found by watching a patched run, so a new fusion is covered without a word here."""
    monkeypatch.setattr(_head, "CHUNK_BYTES", 1 << 14)
    require_stocks_results(workload(model_type, with_adapters, target.device), fused_loss=True)


def require_stocks_results(work, **options):
    accel.patch_all(strict=True, **options)
    work()  # the first-use checks
    added = called_by_accel(work)
    assert (torch, "cat") in added

    patched = {place: with_larger_results(work, *place) for place in added}
    accel.unpatch_all()
    assert_close(patched, {place: with_larger_results(work, *place) for place in added}, 1e-3)


@pytest.mark.parametrize("model_type", ["qwen3_vl", on_demand("qwen3_5")])
def test_likewise_for_compact_packed_and_mixed_batches_and_for_decoding(model_type):
    model, batch = family_models.build(model_type), batch_of([[*row, "clip", 9] for row in GROUP], [2, 0, 1])
    ids, positions = torch.arange(12)[None], torch.arange(6).repeat(2).expand(4, 1, -1)

    def work():
        results = [step(model, batch)["loss"][None], *generate(model.eval(), text_batch(), 3).logits]
        if model_type == "qwen3_vl":  # for Qwen3.5, accel corrects stock
            results.append(model(ids, position_ids=positions, use_cache=False).logits.detach())
        return torch.concatenate([each.flatten() for each in results])

    require_stocks_results(work, compact=True, mixed_batches=True)


def test_a_fusion_stays_on_beside_a_replaced_function_that_stock_does_not_call():
    model = family_models.build("qwen3_vl_moe")
    block, x = model.get_decoder().layers[-1].mlp, torch.randn(1, 6, 128)
    stock = block(x)
    accel.patch_all(strict=True)
    with kernel_calls("cpu") as calls:
        assert_close(with_larger_results(lambda: block(x), torch, "mm"), stock)
    assert calls["experts"] == 1
