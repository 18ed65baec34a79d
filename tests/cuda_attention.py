"""Inputs for attention on a GPU, and a watch on the operators that serve it."""

from itertools import accumulate
from types import SimpleNamespace

import family_models
import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._dispatch._accuracy import compare, maker
from accel._models._released import RELEASED
from accel._registry._op import OPS
from accel.patches.transformers.compact.layout import Layout
from accel.patches.transformers.packing.cost import compacting_repays
from helpers import FUNCTIONS

BF16 = torch.bfloat16
FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)
each_op = pytest.mark.parametrize("name", ["varlen_attention", "prefix_attention"])
FORWARD_AND_BACKWARD = ["_flash_attention_forward", "_flash_attention_backward"]
PROMPT = list(range(1, 20))


def pretend(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    accel.unpatch_all()  # which forgets the routes


class Attentions(TorchDispatchMode):
    """Notes PyTorch's attention operators on the GPU. The math kernel shows as its softmax."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if ("attention" in name or name == "_safe_softmax") and args[0].is_cuda:
            self.names.append(name)
            self.shapes.append((name, *(tuple(t.shape) for t in args[:2] if isinstance(t, torch.Tensor))))
        return func(*args, **kwargs or {})

    def given_to_cudnn(self):
        return {shapes for shapes in self.shapes if "cudnn" in shapes[0]}


def inputs(name, lengths=(9, 30), width=64, *, causal=True, dtype=BF16):
    """After a prefix, each sequence has five more keys than queries."""
    make, lengths = maker("cuda", dtype), list(lengths)
    keys = [n + 5 * (name == "prefix_attention") for n in lengths]
    tensors = make(sum(lengths), 4, width), *make(2, sum(keys), 2, width)
    offsets = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device="cuda") for each in (lengths, keys)]
    if name == "prefix_attention":
        return *tensors, *offsets, lengths, keys, width**-0.5
    return *tensors, offsets[0], lengths, width**-0.5, causal


def operators(name, args, run=None):
    """Requires right results and gradients of the op, and names the attention operators that gave them."""
    with Attentions() as seen:
        compare(OPS[name], run or FUNCTIONS[name], args, backward=True)
    return seen.names


def text_model(width=64):
    model = family_models.build("qwen3_vl", "sdpa")
    model.config.text_config.head_dim = width
    return type(model)._from_config(model.config, attn_implementation="sdpa").to("cuda", BF16)


def packed(*lengths):
    positions = torch.cat([torch.arange(n) for n in lengths])[None].cuda()
    return {"input_ids": positions + 1, "position_ids": positions.expand(4, 1, -1), "use_cache": False}


def repays_at_8b(implementation, tokens, shared, padding=0):
    """For two rows, of which the second has the `shared` tokens and the `padding`."""
    config = SimpleNamespace(**RELEASED["Qwen3-VL-8B"]["text_config"], _attn_implementation=implementation)
    real = torch.ones(2, tokens, dtype=torch.bool)
    real[1, tokens - padding :] = False
    layout = Layout.of(real, torch.zeros_like(real), [0, 0], [0, shared], torch.device("cpu"))
    embeds = torch.empty(1, dtype=BF16, device="cuda")
    return compacting_repays(config, embeds, layout)
