"""The libraries that people use instead of accel, called through their own code."""

import ast
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from accel._models._families import BY_TYPE
from accel._registry._op import OPS
from accel._support._log import Unavailable
from accel._support._runtime import require

# Liger's loss takes 64 or 128 rows at a time by default. This is its own switch for 16 times as many.
LIGER_TUNED = {"chunk_mem_const": 16}


def absence(contender: str, device_type: str | None) -> str | None:
    """Why a peer cannot run, if that is known without trying. No device type means that nothing will run."""
    if contender.startswith("liger"):
        if importlib.util.find_spec("liger_kernel") is None:
            return "liger-kernel is not installed"
        return "Liger has no CPU kernels" if device_type == "cpu" else None
    if contender == "hub-kernels" and importlib.util.find_spec("kernels") is None:
        return "kernels is not installed"
    if contender in ("verl", "vllm") and importlib.util.find_spec(contender) is None:
        return f"{contender} is not installed"
    return None


def patch_with_liger(model_type: str, *, tuned: bool) -> None:
    """Before the model is built. Tuned, it also gets Liger's SwiGLU, which the default patch leaves out."""
    liger = require("liger_kernel.transformers")
    getattr(liger, f"apply_liger_kernel_to_{model_type}")()
    if tuned:
        family = BY_TYPE[model_type]
        module = require(family.module)
        setattr(module, family.name("mlp", module), liger.LigerSwiGLUMLP)


def use_hub_kernels(model: Any) -> None:
    """What `from_pretrained(use_kernels=True)` does. It downloads them, and keeps quiet if the device has none."""
    model.use_kernels = True
    hubs = [m for m in model.modules() if "forward" in vars(m) and m.forward.__func__ is not type(m).forward]
    if not hubs:
        raise Unavailable("use_kernels=True has no kernel for this model on this device")


def patch_with_verl(model_type: str) -> None:
    if patches := getattr(_verl(), "NPU_PATCHES", None):  # older releases patch when they are imported
        patches[model_type]()


def liger_op(name: str) -> Callable[..., Any]:
    functional, rope = require("liger_kernel.transformers.functional"), require("liger_kernel.transformers.rope")

    def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> Any:
        rotate = rope.liger_rotary_pos_emb_vision if upcast else rope.liger_rotary_pos_emb
        return rotate(q, k, cos.squeeze(1), sin.squeeze(1))

    def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        return functional.liger_layer_norm(total := residual + x, weight, bias, eps), total

    return _pick(
        name,
        rms_norm=functional.liger_rms_norm,
        add_rms_norm=lambda *args: functional.liger_fused_add_rms_norm(*args[:4]),
        add_layer_norm=add_layer_norm,
        swiglu=functional.liger_swiglu,
        rotary_qk=rotary_qk,
    )


def verl_op(name: str) -> Callable[..., Any]:
    """verl's are methods of modules, so they get stand-ins whose projections do nothing."""
    verl = _verl()

    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
        return verl.rms_norm_forward_npu(SimpleNamespace(weight=weight, variance_epsilon=eps), x)

    def swiglu(gate: Tensor, up: Tensor) -> Any:
        mlp = SimpleNamespace(gate_proj=lambda _: gate, up_proj=lambda _: up, down_proj=lambda x: x)
        return verl.silu_forward_npu(mlp, None)

    def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> Any:
        if upcast:
            raise Unavailable("it leaves the vision tower alone")
        return verl.apply_rotary_pos_emb_npu(q, k, cos.squeeze(1), sin.squeeze(1))

    return _pick(name, rms_norm=rms_norm, swiglu=swiglu, rotary_qk=rotary_qk)


def verl_logprobs(logits: Tensor, labels: Tensor, entropy: bool) -> list[Tensor]:
    """What verl's FSDP engine takes from the logits on an NPU, at a temperature of 1."""
    results = [_verl_function("logprobs_from_logits_torch_npu")(logits, labels)]
    return [*results, _verl_function("entropy_from_logits")(logits)] if entropy else results


def _pick(name: str, **functions: Callable[..., Any]) -> Callable[..., Any]:
    """A peer's function for the op, or else its functions for the op's parts, in turn, as a model would call them."""
    if name in functions:
        return functions[name]
    if name == "norm_rotary_qk" and "rotary_qk" in functions:
        functions["rotary_qk"] = functools.partial(_with_heads_first, functions["rotary_qk"])
    op = OPS[name]
    if not (op.composition and functions.keys() >= set(op.built_from)):
        raise Unavailable("it has no such op")
    return functools.partial(op.composition, *(functions[part] for part in op.built_from))


def _with_heads_first(rotary_qk: Callable[..., Any], *args: Any) -> Any:
    return tuple(t.transpose(1, 2) for t in rotary_qk(*(t.transpose(1, 2) for t in args[:4]), args[4]))


def _pytorchs_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def stock_op(name: str) -> Callable[..., Any]:
    return _stock_attention if name == "varlen_attention" else OPS[name].reference


def _stock_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: list[int], scale: float, causal: bool
) -> Any:
    """transformers takes images in turn, but packed text as one row under a mask, with k and v for every head."""
    if not causal:
        return OPS["varlen_attention"].reference(q, k, v, cu_seqlens, lengths, scale, causal)
    q, k, v = (t.transpose(0, 1).unsqueeze(0) for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    mask = _packed_mask(tuple(lengths), q.device)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).squeeze(0).transpose(0, 1)


@functools.lru_cache(maxsize=1)  # a model builds it once for all its layers
def _packed_mask(lengths: tuple[int, ...], device: torch.device) -> Any:
    return torch.block_diag(*(torch.ones(n, n, dtype=torch.bool).tril() for n in lengths)).to(device)[None, None]


PYTORCH_OPS = {
    name: _pick(name, rms_norm=_pytorchs_norm, rotary_qk=OPS["rotary_qk"].reference)
    for name in ("rms_norm", "add_rms_norm", "norm_rotary_qk")
}


@functools.cache
def _verl() -> ModuleType:
    """The one file, since importing the package needs Ray and the rest of its stack."""
    spec: Any = importlib.util.spec_from_file_location("verl_npu_patch", _in_verl("models/transformers/npu_patch.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _verl_function(name: str) -> Any:
    """The one function, since its file imports the package."""
    path = _in_verl("utils/torch_functional.py")
    body = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == name]
    if not body:
        raise Unavailable(f"this release of verl has no {name}")
    namespace = {"torch": torch, "torch_npu": require("torch_npu")}
    exec(compile(ast.Module(body, []), path, "exec"), namespace)
    return namespace[name]


def _in_verl(path: str) -> Path:
    package: Any = importlib.util.find_spec("verl")
    return Path(package.origin).parent / path
