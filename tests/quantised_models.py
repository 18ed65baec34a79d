"""Tiny checkpoints in each quantised format, loaded by the real libraries through `from_pretrained`."""

import json

import family_models
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel._models._building import transformers_release

_BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    "int8 with outliers": {"load_in_8bit": True, "llm_int8_threshold": 2.0},  # a tiny model has none above the usual 6
}
_TORCHAO = {
    "ao int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "ao fp8": lambda ao: ao.Float8WeightOnlyConfig(),
    "ao intx": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)),
    "ao int4": lambda ao: ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"),
    "ao int8 by token": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "ao int8 by tensor": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()),
    "ao intx by token": lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(16)),
    # Without the bound, stock makes NaN of padding, which is all zeros.
    "ao fp8 by token": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), activation_value_lb=1e-12
    ),
    "ao fp8 by tensor": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(),
}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
_FP8 = {"num_bits": 8, "type": "float"}
_BY_CHANNEL = {"weights": _FP8 | {"strategy": "channel"}}
_COMPRESSED_TENSORS = {
    "ct int4": {"weights": _INT4},
    "ct fp8 by token": _BY_CHANNEL | {"input_activations": _FP8 | {"strategy": "token", "dynamic": True}},
    "ct fp8 by tensor": _BY_CHANNEL | {"input_activations": _FP8 | {"strategy": "tensor", "dynamic": True}},
}
_FOR_GPUS = {"ao int4": (8, 0), "ao fp8 by token": (9, 0), "ao fp8 by tensor": (8, 9)}
_BLOCK = 16


class Checkpoints:
    """Saves each one at its first use."""

    def __init__(self, folder):
        self.folder = folder

    def load(self, name, device="cpu", dtype=torch.float32, model_type="qwen3", **options):
        pytest.importorskip("accelerate")
        if transformers_release() < (5, 0):
            pytest.skip("transformers 4 loads these formats only on a GPU")
        if name in _FOR_GPUS and (device == "cpu" or torch.cuda.get_device_capability() < _FOR_GPUS[name]):
            pytest.skip("torchao has no kernel for this device")
        saved_as = name if name in (*_COMPRESSED_TENSORS, "fp8") else "plain"
        if name in _BITSANDBYTES:
            pytest.importorskip("bitsandbytes")
            settings = _BITSANDBYTES[name] | {"bnb_4bit_compute_dtype": dtype}
            options["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
        elif name in _TORCHAO:
            config = _TORCHAO[name](pytest.importorskip("torchao.quantization"))
            config.set_inductor_config = False  # which would change PyTorch's settings for the other tests
            options["quantization_config"] = transformers.TorchAoConfig(config)
        elif name in _COMPRESSED_TENSORS:
            pytest.importorskip("compressed_tensors")
        options |= {"dtype": dtype, "device_map": device, "use_kernels": False}  # which would come from the Hub
        model = family_models.model_class(model_type).from_pretrained(self.saved(saved_as, model_type), **options)
        return as_without_avx512(model)

    def saved(self, name, model_type="qwen3"):
        folder = self.folder / f"{model_type} {name}"
        if not folder.exists():
            model = _built(model_type)
            if name in _COMPRESSED_TENSORS:
                _save_compressed(model, _COMPRESSED_TENSORS[name], folder)
            else:
                model.save_pretrained(folder)
            if name == "fp8":
                _convert_to_fp8(folder)
        return folder


def as_without_avx512(model):
    """With it, bitsandbytes repacks 4-bit weights and multiplies in bf16. The tests are to be the same on every CPU."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def _built(model_type):
    config = family_models.config(model_type)
    if model_type == "qwen3":  # torchao takes a matrix of 128 by 128 for one that is scaled in blocks
        config.hidden_size, config.tie_word_embeddings = 64, True
    kind = family_models.model_class(model_type)
    return family_models.randomised(lambda: kind._from_config(config)).bfloat16()


def _save_compressed(model, scheme, folder):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {"all": {"targets": ["Linear"], **scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*visual.*"]))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            weights = layer.weight.detach().view(*layer.weight_scale.shape, -1)
            scale, _ = calculate_qparams(*weights.aminmax(dim=-1), layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def _convert_to_fp8(folder):
    """As Qwen's FP8 checkpoints are laid out, with smaller blocks."""
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        blocks = weights[name].float().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        weights[name] = (blocks / scales).to(torch.float8_e4m3fn).view(weights[name].shape)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))
