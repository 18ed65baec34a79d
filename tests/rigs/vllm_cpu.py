"""The real vLLM engine on a CPU, from its CUDA wheel and with none of its compiled code.

This is a vLLM plugin. Plain PyTorch stands in for the kernels of attention, delta nets and experts; the scheduler,
runner, model, layers, compiler and sampler are vLLM's own. To run any command on it:

    python tests/rigs/vllm_cpu.py accel bench vllm
"""

import atexit
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

STAY_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SETTINGS = STAY_LOCAL | {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The model runner is written in Triton.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
ENTRY_POINTS = """
[vllm.platform_plugins]
rig = rigs.vllm_cpu:platform
[vllm.general_plugins]
rig = rigs.vllm_cpu:stand_in
"""


def install():
    """For this process and its children, before vLLM is imported."""
    if importlib.metadata.entry_points(group="vllm.platform_plugins", name="rig"):
        return  # by a parent, whose cache of model facts is worth sharing
    folder = _temporary_folder()
    info = folder / "rig-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rig\nVersion: 0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    paths = [str(folder), str(Path(__file__).resolve().parents[1])]
    sys.path += paths
    os.environ.update(SETTINGS, VLLM_CACHE_ROOT=str(folder / "cache"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


def _temporary_folder():
    folder = tempfile.mkdtemp(prefix="vllm-rig-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def platform():
    return "rigs.vllm_platform.Platform"


def stand_in():
    import torch
    from vllm.utils import network_utils, torch_utils
    from vllm.v1.attention.backends.cpu_attn import ops as kernels

    kernels.cpu_attn_reshape_and_cache = _write_cache
    kernels.cpu_attention_with_kv_cache = _attention
    kernels.cpu_attn_get_scheduler_metadata = lambda **_: None
    kernels.cpu_prepack_moe_weight, kernels.cpu_fused_moe = lambda weight, isa: weight, _experts
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots

    if importlib.util.find_spec(name := "vllm.model_executor.layers.fused_moe.cpu_fused_moe"):
        moe = importlib.import_module(name)  # 0.23's plain experts build a layer in mid-forward, and fail
        moe._CPU_MOE_ACT_FN[moe.MoEActivation.SILU] = moe.SiluAndMul.forward_native

    experts = importlib.import_module("vllm.model_executor.layers.fused_moe.experts.cpu_moe")
    if padding := getattr(experts, "_CPUPaddedIntermediateMixin", None):
        padding._pad_moe_intermediate = lambda *_: None  # only its kernel needs that, and it breaks `reload_weights`

    delta_net = importlib.import_module("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention")
    # The operator's schema is made from these.
    _delta_net.__annotations__ = inspect.get_annotations(delta_net.cpu_gdn_attention_core, eval_str=True)
    delta_net.cpu_gdn_attention_core = _delta_net

    if torch_utils.async_tensor_h2d.__defaults__ == (True,):  # 0.23 would pin memory, for Omni's audio tower
        torch_utils.async_tensor_h2d.__defaults__ = (False,)

    # vLLM's port probe and torch's TCP store would bind every interface.
    network_utils._get_open_port = loopback_port
    if not hasattr(network_utils, "get_file_store_init_method"):
        for executor in ("uniproc_executor", "multiproc_executor"):
            module = importlib.import_module(f"vllm.v1.executor.{executor}")
            module.get_distributed_init_method = lambda *_: f"file://{_temporary_folder()}/store"


def loopback_port(*_, **__):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [block, head, place in the block, width], and a negative slot is padding."""
    slots = slots[: len(key)]
    real, block_size = slots >= 0, key_cache.shape[2]
    for new, cache in [(key, key_cache), (value, value_cache)]:
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[: len(slots)][real]


def _attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    import torch

    for start, end, length, blocks in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        if start < end:
            used = blocks[: -(-length // key_cache.shape[2])].long()
            k, v = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
            causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
            result = attend(query[start:end].transpose(0, 1), k, v, causal)
            output[start:end] = result.transpose(0, 1).reshape_as(output[start:end])


def _delta_net(mixed_qkv, b, a, core_attn_out, layer_name):
    """The convolution and the recurrence, token by token, on the states that vLLM keeps for each request."""
    import torch
    from torch.nn import functional
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step, (windows, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    bounds = step.non_spec_query_start_loc.tolist()
    decays = (-layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        slot = step.non_spec_state_indices_tensor[request].item()
        window, state = windows[slot] if is_conv_state_dim_first() else windows[slot].T, states[slot]
        if step.has_initial_state is not None and not step.has_initial_state[request]:
            window.zero_(), state.zero_()
        seen = torch.cat([window, mixed_qkv[start:end].T], 1)
        window.copy_(seen[:, -window.shape[1] :])
        mixed = functional.silu(functional.conv1d(seen, layer.conv1d.weight, groups=len(seen))).T.contiguous()
        q, k, v = (t[0].float() for t in layer.rearrange_mixed_qkv(mixed))
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
        q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1)[..., None] for t in (q / q.shape[-1] ** 0.5, k))
        for i, token in enumerate(range(start, end)):  # a state is [head, value, key]
            state *= decays[token, :, None, None]
            state += b[token, :, None, None].sigmoid() * (v[i, ..., None] - state @ k[i]) @ k[i].mT
            core_attn_out[token] = (state @ q[i])[..., 0]


def _experts(output, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, *_):
    import torch

    output.zero_()
    for expert in chosen.unique().tolist():
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ gate_up[expert].T).chunk(2, -1)
        output[rows] += ((torch.nn.functional.silu(gate) * up) @ down[expert].T * weights[rows, ranks, None]).to(
            x.dtype
        )


def _map_slots(query_start_loc, positions, block_table, slots, block_size):
    for start, end, blocks in zip(query_start_loc, query_start_loc[1:], block_table, strict=False):
        slots[start:end] = blocks[positions[start:end] // block_size] * block_size + positions[start:end] % block_size


if __name__ == "__main__":
    install()
    sys.exit(subprocess.call(sys.argv[1:]))
