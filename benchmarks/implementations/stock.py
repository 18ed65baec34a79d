"""Stock transformers: as it comes, as a careful user would set it up, and with what it and PyTorch offer for speed."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from accel._registry._op import OPS
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.runner.implementation import Function, Implementation, needs, op_from


def _op(name: str) -> Function:
    return _attention if name == "varlen_attention" else OPS[name].reference


def _attention(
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


STOCK = Implementation("stock", "#8c8c8c", order=0, is_reference=True, help="The code that runs without accel.", op=_op)
# Many CPUs have no bf16 matmul, and a careful user runs fp32 on them.
STOCK_FP32 = Implementation(
    "stock-fp32",
    help="Stock in fp32, which is faster than bf16 on a CPU without bf16 instructions.",
    order=10,
    joins=lambda suite, case: suite == "models" and case.device.type == "cpu" and case.subject.dtype != torch.float32,
    is_reference=True,
    dtype=torch.float32,
)
STOCK_EAGER = Implementation(
    "stock-eager",
    help="Stock with its eager loop over the experts.",
    order=10,
    joins=lambda suite, case: suite == "experts",
    config={"_experts_implementation": "eager"},
)
# cuDNN's attention plans anew for each length of the cache.
STOCK_NO_CUDNN = Implementation(
    "stock-no-cudnn",
    "#404040",
    help="Stock with the attention kernels of cuDNN switched off.",
    order=10,
    joins=lambda suite, case: suite == "generate" and case.device.type == "cuda",
    is_reference=True,
    patch=lambda model_type: torch.backends.cuda.enable_cudnn_sdp(False),
)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _chunked_loss() -> Function:
    """Without options, it builds the logits as stock does."""
    if not hasattr(nn, "LinearCrossEntropyOptions"):
        raise Unavailable("this release of PyTorch has no chunked linear_cross_entropy")
    return functools.partial(functional.linear_cross_entropy, options=nn.LinearCrossEntropyOptions())


def _compile(model: Any) -> None:
    """The repeated blocks and the loss. The whole model breaks on the images' shapes, and takes far longer."""
    # Or each layer that uses the cache would be compiled for its own index, which takes minutes in all.
    cache = require("transformers").DynamicCache
    cache.update = torch.compiler.disable(cache.update)
    torch._dynamo.config.allow_unspec_int_on_nn_module = True
    torch._dynamo.config.recompile_limit = 64
    for block in (*model.model.language_model.layers, *model.model.visual.blocks):
        block.compile()
    model.loss_function = torch.compile(model.loss_function)


@functools.cache
def _compiled_generation() -> dict[str, Any]:
    config = require("transformers").CompileConfig()
    config._compile_all_devices = True  # or a CPU or NPU would get the static cache alone
    return {"cache_implementation": "static", "compile_config": config}


def _use_hub_kernels(model: Any) -> None:
    """What `from_pretrained(use_kernels=True)` does. It downloads them, and keeps quiet if the device has none."""
    model.use_kernels = True
    hubs = [m for m in model.modules() if "forward" in vars(m) and m.forward.__func__ is not type(m).forward]
    if not hubs:
        raise Unavailable("use_kernels=True has no kernel for this model on this device")


PYTORCH = Implementation(
    "pytorch",
    "#cc79a7",
    help="The fused function that PyTorch itself offers for the op or the loss.",
    order=20,
    joins=lambda suite, case: suite == "ops" and case.op in ("rms_norm", "add_rms_norm", "norm_rotary_qk"),
    is_traceable=False,
    op=functools.partial(op_from, rms_norm=_rms_norm, rotary_qk=OPS["rotary_qk"].reference),
    losses=lambda stock: [_chunked_loss()],
)
COMPILED = Implementation(
    "compiled",
    "#56b4e9",
    help="Stock with torch.compile. The time for compiling is not included.",
    order=30,
    prepare=_compile,
    generate_options=_compiled_generation,
    op=lambda name: torch.compile(OPS[name].reference, dynamic=False, fullgraph=True),
    losses=lambda stock: [torch.compile(stock)],
)
HUB_KERNELS = Implementation(
    "hub-kernels",
    help="transformers with use_kernels=True.",
    why_absent=needs("kernels"),
    prepare=_use_hub_kernels,
)
