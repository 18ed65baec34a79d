"""What a row of the table claims: each of its patches runs on that family, and the results are stock's.

A patch that is added to a row is tested with no change here. A new patch needs an entry in PROOFS, unless it is
enough that a kernel of one of its ops runs in a training step.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import family_models
import pytest
import torch
from family_models import BY_TYPE, patch_names
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._dispatch._accuracy import Error, relative_error
from accel._models import tiny_model
from accel._models._building import transformers_release
from accel._models._families import FAMILIES
from accel._registry._discovery import registry
from accel._registry._op import OPS
from helpers import TESTS, assert_close, can_serve, fallbacks, kernel_calls, on_demand

each_family = pytest.mark.parametrize("model_type", BY_TYPE)
PROVED = patch_names() - {"generate", "compact", "flash_lengths", "reuse", "mtp"}  # which have tests of their own
ROWS = [(family.model_type, name) for family in FAMILIES for name in family.patches if name in PROVED]
ATTENTIONS = ("attention", "vision_attention", "packed_attention")
OPTIONS = ("fused_loss", "mixed_batches")
# The release that brought what a patch acts on, where that is later than the family.
SINCE = {("qwen3_moe", "experts"): (5, 0), ("qwen3_omni_moe", "experts"): (5, 0)}


def ops_of(name):
    return next(patch.ops for patch in registry().patches if patch.name == name)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ranks = Counter()  # by operator, and the rank of its first argument

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ranks[func.overloadpacket.__name__, getattr(args[0], "ndim", None) if args else None] += 1
        return func(*args, **(kwargs or {}))


@dataclass
class Run:
    """One training step."""

    model: torch.nn.Module
    batch: dict
    results: dict
    kernels: Counter

    def host_syncs(self):
        return family_models.host_syncs(self.model, self.batch)

    def without_gradients(self):
        return sum(name not in self.results for name, _ in self.model.named_parameters())

    def convolutions_3d(self):
        with Operators() as seen, torch.no_grad():
            self.model(**self.batch)
        return seen.ranks["convolution", 5]


def step(model, batch, backend):
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)
    model.train().zero_grad()
    with kernel_calls(backend) as calls:
        output = model(**batch, labels=labels, use_cache=False)
    output.loss.backward()
    results = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results["loss"] = output.loss.detach()
    if output.logits is not None:
        results["logits"] = output.logits.detach()[real]
    return Run(model, batch, results, calls)


def text_only(batch):
    return {"input_ids": batch["input_ids"] % 200, "attention_mask": batch["attention_mask"]}


def unpadded(batch):
    return batch | {"attention_mask": torch.ones_like(batch["attention_mask"])}


def packed(batch):
    """Three samples in one row. The first of the four axes is the text's own count."""
    ids = batch["input_ids"][:1, :12] % 200
    positions = torch.cat([torch.arange(length) for length in (5, 3, 4)]).to(ids.device)
    return {"input_ids": ids, "position_ids": positions.expand(4, 1, -1) if len(batch) > 2 else positions[None]}


def batch_in(dtype, batch):
    return {name: tensor.to(dtype) if name == "input_features" else tensor for name, tensor in batch.items()}


@functools.cache
def stock_run(model_type, device, dtype, reshape):
    """The step, and each call of a module in it as "name: class"."""
    model = family_models.build(model_type).to(device, dtype)
    batch = batch_in(dtype, reshape(family_models.batch(model_type, device)))
    names, called = {module: name for name, module in model.named_modules()}, []
    with register_module_forward_hook(
        lambda module, *_: called.append(f"{names.get(module)}: {type(module).__name__}")
    ):
        return step(model, batch, None), called


@dataclass(frozen=True)
class Proof:
    """How to tell that a patch is at work."""

    one_call_for_each: str = ""
    """The module calls that a kernel call stands for."""
    fewer: object = None
    """A measure of a run that the patch lowers."""
    dtype: torch.dtype = torch.float32
    reshape: object = dict


PROOFS = {
    "text_norm": Proof("RMSNorm|hc_norm"),  # which takes two, one for each of Qwen4's streams
    "text_add_norm": Proof("post_attention_layernorm:"),
    "text_mlp": Proof(r"^(?!.*visual).*\.gate_proj:"),
    "text_rotary": Proof(r"^(?!.*audio).*self_attn:"),
    "text_norm_rotary": Proof("q_norm:"),
    "attention": Proof(r"^(?!.*audio).*self_attn:", dtype=torch.bfloat16, reshape=lambda b: unpadded(text_only(b))),
    # Routers, Qwen4's indexer and mixing of streams, and Omni's audio tower are left to PyTorch.
    "linear": Proof(r"^(?!.*(audio|gate:|hyper_connection|indexer)).*: Linear$", dtype=torch.bfloat16),
    "vision_patch_embed": Proof(fewer=Run.convolutions_3d),
    "vision_rotary": Proof(r"visual.*\.attn:"),
    "vision_add_norm": Proof("norm2:"),
    "vision_add_rms_norm": Proof("norm2:"),
    "vision_mlp": Proof(r"visual.*\.gate_proj:"),
    "vision_attention": Proof(r"visual.*\.attn:", dtype=torch.bfloat16),
    "vision_grids": Proof(fewer=Run.host_syncs),
    "deepstack": Proof(fewer=Run.host_syncs),
    "position_ids": Proof(fewer=Run.host_syncs),
    "packed_attention": Proof("self_attn:", dtype=torch.bfloat16, reshape=packed),
    "fused_loss": Proof(fewer=lambda run: "logits" in run.results),
    "mixed_batches": Proof(fewer=Run.without_gradients, reshape=text_only),
}


def prove(model_type, name, backend, device):
    proof, ops = PROOFS.get(name, Proof()), ops_of(name)
    if ops and all(OPS[op].optional and not can_serve(op, device) for op in ops):
        pytest.skip(f"the {backend} backend leaves this to PyTorch")
    if name == "packed_attention" and BY_TYPE[model_type].recurrent:
        pytest.skip("stock mixes the samples, so test_delta_net.py compares with each one alone")
    stock, called = stock_run(model_type, device, proof.dtype, proof.reshape)
    before = proof.fewer and proof.fewer(stock)

    status = accel.patch_all(skip=patch_names() - {name}, strict=True, **{option: option == name for option in OPTIONS})
    (own,) = (p for p in status.patches if (p.name, p.module) == (name, BY_TYPE[model_type].module))
    if transformers_release() < SINCE.get((model_type, name), ()):
        assert own.cause == "absent"
        pytest.skip(own.reason)
    assert own.state == "applied", own.reason  # `strict` lets an absent one pass
    run = step(stock.model, stock.batch, backend)
    assert not fallbacks()
    # The NPU rotates q and k in turn, and builds Qwen3.5's add + norm from the plain norm.
    served = sum(run.kernels[op] for op in ops) + run.kernels["rotary_mul"] // 2
    if (backend, name) == ("npu", "text_add_norm") and model_type.startswith("qwen3_5"):
        served += run.kernels["rms_norm"]
    if proof.fewer:
        assert proof.fewer(run) < before
    elif proof.one_call_for_each:
        assert served == sum(len(re.findall(proof.one_call_for_each, call)) for call in called) > 0
    else:
        assert served

    expected = {key: value for key, value in stock.results.items() if key != "logits" or name != "fused_loss"}
    assert not any(run.results.pop(key).any() for key in run.results.keys() - expected.keys()), "zeros, for idle towers"
    if proof.dtype == torch.float32:
        assert_close(*map(without_noise, (run.results, expected)), 1e-4)
    else:
        assert_close(*map(by_kind, (run.results, expected)), 3e-2)


def without_noise(results):
    """A softmax ignores the bias of its keys, whose gradient is therefore rounding errors alone."""
    return {name: tensor for name, tensor in results.items() if not re.search(r"audio.*k_proj\.bias", name)}


def by_kind(results):
    """In bf16, one number or one small gradient is right or wrong by luck."""
    gradients = [results[name].flatten() for name in sorted(results.keys() - {"loss", "logits"})]
    return {"logits": results["logits"], "gradients": torch.cat(gradients)}


def is_essential(model_type, name):
    """Attention is proved on each backend. Counting syncs is slow, and alike in the dense and MoE siblings."""
    if model_type in ("qwen4_moe", "qwen4_exp"):  # the rest is dense Qwen4's
        return name == "experts"
    if PROOFS.get(name, Proof()).fewer is Run.host_syncs:
        return "moe" not in model_type
    return name not in ATTENTIONS


@pytest.mark.parametrize(("model_type", "name"), [row for row in ROWS if is_essential(*row)])
def test_each_patch_alone(model_type, name):
    prove(model_type, name, "cpu", "cpu")


@pytest.mark.parametrize(("model_type", "name"), [on_demand(*row, unless=row[1] in ATTENTIONS) for row in ROWS])
def test_each_patch_alone_on_each_backend(target, model_type, name):
    prove(model_type, name, target.backend, target.device)


@each_family
def test_all_together_in_training_and_generation(model_type):
    model, batch = family_models.build(model_type), family_models.batch(model_type)
    stock = tiny_model.train_and_generate(model, batch)
    accel.patch_all(strict=True)
    assert_close(*map(without_noise, (tiny_model.train_and_generate(model, batch), stock)), 1e-4)
    assert not fallbacks()


def with_every_expert(model):
    """Where two experts all but tie, rounding picks one, and the error would measure that luck."""
    for module in model.modules():
        if hasattr(module, "top_k"):
            module.top_k = module.num_experts
    return model


@each_family
def test_all_together_in_bf16_are_no_worse_than_stock(model_type):
    narrow, wide = (with_every_expert(family_models.build(model_type)) for _ in range(2))
    stock = step(narrow.bfloat16(), batch_in(torch.bfloat16, family_models.batch(model_type)), None)
    wide.load_state_dict(narrow.state_dict())
    truth = step(wide, family_models.batch(model_type), None)
    accel.patch_all(strict=True)
    run = step(stock.model, stock.batch, "cpu")
    ours, theirs, true = (by_kind(each.results) for each in (run, stock, truth))
    assert ours["logits"].dtype == theirs["logits"].dtype
    for kind in true:
        Error(kind, relative_error(ours[kind], true[kind]), relative_error(theirs[kind], true[kind])).require_no_worse()


def support_table():
    """One row for the patches that the same families get. If most do, it names the others."""
    patches = {}
    for name in dict.fromkeys(name for family in FAMILIES for name in family.patches):
        given = [f"`{family.model_type}`" for family in FAMILIES if name in family.patches]
        others = [f"`{family.model_type}`" for family in FAMILIES if name not in family.patches]
        everyone = f"All except {', '.join(others)}" if others else "All"
        patches.setdefault(everyone if len(others) <= 4 else ", ".join(given), []).append(f"`{name}`")
    rows = [["Patches", "Families"], ["---"] * 2, *([", ".join(names), who] for who, names in patches.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_docs_have_the_table():
    page = (TESTS.parent / "docs/reference/models.md").read_text()
    assert f"\n\n{support_table()}\n" in page, f"put this in docs/reference/models.md:\n\n{support_table()}"


def test_mixed_batches_stops_several_ranks_on_a_family_that_it_does_not_cover(caplog, monkeypatch):
    model, batch = family_models.build("qwen2_vl"), family_models.batch("qwen2_vl")
    status = accel.patch_all(mixed_batches=True, strict=True)
    (own,) = (p for p in status.patches if (p.name, p.module) == ("mixed_batches", type(model).__module__))
    assert (own.state, own.cause) == ("skipped", "absent")
    model(**batch)  # one rank has no other to keep step with
    assert not caplog.text

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="mixed_batches=True cannot keep the ranks in step"):
        family_models.build("qwen2_vl")(**batch)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5"])
def test_rotary_tables_that_can_be_read_only_once(model_type):
    """Qwen4's attention in transformers 5.17 has them in a generator."""
    model = family_models.build(model_type)
    ids = torch.arange(1, 9)[None]
    stock = model(ids).logits

    def as_a_generator(module, args, kwargs):
        return args, kwargs | {"position_embeddings": iter(kwargs["position_embeddings"])}

    for layer in model.get_decoder().layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.register_forward_pre_hook(as_a_generator, with_kwargs=True)
    accel.patch_all()
    with kernel_calls("cpu") as calls:
        assert_close(model(ids).logits, stock)
    assert calls["norm_rotary_qk"] + calls["zero_centred_norm_rotary_qk"]
