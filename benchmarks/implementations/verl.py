"""verl's patches for an NPU, called through its own code."""

import ast
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor

from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner.implementation import Function, Implementation, needs, op_from

_NPU_PATCH = "verl.models.transformers.npu_patch"


def _patch(model_type: str) -> None:
    if patches := getattr(_verl(), "NPU_PATCHES", None):  # older releases patch when they are imported
        patches[model_type]()


def _op(name: str) -> Function:
    """verl's are methods of modules, so they get stand-ins whose projections do nothing."""
    verl = _verl()

    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
        return verl.rms_norm_forward_npu(SimpleNamespace(weight=weight, variance_epsilon=eps), x)

    def swiglu(gate: Tensor, up: Tensor) -> Any:
        mlp = SimpleNamespace(gate_proj=lambda _: gate, up_proj=lambda _: up, down_proj=lambda x: x)
        return verl.silu_forward_npu(mlp, None)

    def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, upcast: bool) -> Any:
        if upcast:
            raise Unavailable("verl does not patch the vision encoder")
        return verl.apply_rotary_pos_emb_npu(q, k, cos.squeeze(1), sin.squeeze(1))

    return op_from(name, rms_norm=rms_norm, swiglu=swiglu, rotary_qk=rotary_qk)


def _logprobs(logits: Tensor, labels: Tensor, entropy: bool) -> list[Tensor]:
    """What verl's FSDP engine takes from the logits on an NPU, at a temperature of 1."""
    results = [_verl_function("logprobs_from_logits_torch_npu")(logits, labels)]
    return [*results, _verl_function("entropy_from_logits")(logits)] if entropy else results


@functools.cache
def _verl() -> ModuleType:
    """The one file, since importing the package needs Ray and the rest of its stack."""
    if _NPU_PATCH not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(_NPU_PATCH, _in_verl("models/transformers/npu_patch.py"))
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[_NPU_PATCH] = module
        wrapt.notify_module_loaded(module)  # as an import would, for accel's patches
    return sys.modules[_NPU_PATCH]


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


VERL = Implementation(
    "verl",
    "#0072b2",
    help="transformers with the patches that verl applies on an NPU.",
    joins=lambda suite, case: suite in ("ops", "models", "experts", "counts") and case.device.type == "npu",
    why_absent=needs("verl"),
    patch=_patch,
    op=_op,
    logprobs=_logprobs,
)
VERL_WITH_ACCEL = Implementation(
    "verl+accel",
    "#56b4e9",
    help="accel together with the patches that verl applies on an NPU.",
    order=65,
    joins=lambda suite, case: suite == "counts" and case.device.type == "npu" and not case.name.startswith("log-probs"),
    why_absent=needs("verl"),
    is_accel=True,
    patch=_patch,
)
