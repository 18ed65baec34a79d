"""llama.cpp on the CPU, through llama-cpp-python, on a GGUF file of the weights that the others run."""

import ctypes
import importlib.util
import logging
import math
import re
import tempfile
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel._models._released import has_experts
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel.benchmarks.implementations.stock import STOCK
from accel.benchmarks.runner import Implementation, Turn, sample
from accel.benchmarks.runner.resident_model import kept
from accel.benchmarks.runner.subject import Subject, fill
from accel.benchmarks.suites.generate.steps import WARM_UP_TOKENS, TextCase

# What llama.cpp calls each of Linux's flags that a 16-bit matmul gains by.
_INSTRUCTIONS = {
    **{"avx": "AVX", "avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "avx512f": "AVX512", "avx512_bf16": "AVX512_BF16"},
    **{"asimd": "NEON", "asimdhp": "FP16_VA"},
}
_CACHE_STEP = 256  # tokens, of which it makes each sequence's cache a multiple


def _why_absent(device_type: str | None) -> str | None:
    packages = {"llama_cpp": "llama-cpp-python", "gguf": "gguf"}
    return next(
        (f"{name} is not installed" for module, name in packages.items() if not importlib.util.find_spec(module)), None
    )


def cpu_flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    line = re.search(r"^(?:flags|Features)\s*: (.*)", info.read_text(), re.MULTILINE) if info.exists() else None
    return set(line[1].split()) if line else set()


def features_of(system_info: str, flags: Collection[str]) -> list[str]:
    """What a build has. Raises if that is less than the CPU has, since beating such a build would prove nothing."""
    features = re.findall(r"(\w+) = 1\b", system_info)
    if missing := [name for flag, name in _INSTRUCTIONS.items() if flag in flags and name not in features]:
        raise Unavailable(
            f"this build lacks {', '.join(missing)}, which this CPU has. Build llama-cpp-python on this machine"
        )
    return features


def _write_gguf(subject: Subject, dtype: torch.dtype, path: Path) -> None:
    """The text model and its head, without a tokenizer."""
    gguf, model = require("gguf"), subject.build(STOCK, torch.device("cpu"))
    fill(model)
    text, config = model.get_decoder(), model.config.get_text_config()
    is_llama, frequencies = config.model_type == "llama", text.rotary_emb.inv_freq
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.QWEN3  # on text, mRoPE is RoPE
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(frequencies[1].item() ** -len(frequencies))  # they are made up too
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    weights = {f"model.{name}": weight for name, weight in text.state_dict().items()}
    if model.lm_head.weight is not text.embed_tokens.weight:
        weights["lm_head.weight"] = model.lm_head.weight.detach()
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType.BF16 if dtype == torch.bfloat16 else gguf.GGMLQuantizationType.F16
    for name, weight in weights.items():
        if is_llama and name.endswith(("q_proj.weight", "k_proj.weight")):  # its Llama rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        its_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.dim() == 1:
            writer.add_tensor(its_name, weight.float().numpy())
        else:
            writer.add_tensor(its_name, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Engine:
    """A loaded model, with a cache for the most rows of any case."""

    def __init__(self, subject: Subject, dtype: torch.dtype, rows: int, new_tokens: int) -> None:
        self._model = self._context = self._batch = None
        if subject.dtype == torch.float32 or has_experts(subject.description):
            raise Unavailable("llama.cpp is compared only on dense models in bf16 or fp16")
        llama = self._llama = require("llama_cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama.llama_backend_init()
        features = features_of(llama.llama_print_system_info().decode(), cpu_flags())
        self.note = f"llama-cpp-python {llama.__version__}, built with {', '.join(features)}"
        self._vocabulary = subject.text_config["vocab_size"]

        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        with tempfile.TemporaryDirectory(prefix="accel-") as folder:  # a mapped file outlives its name
            _write_gguf(subject, dtype, path := Path(folder, "model.gguf"))
            self._model = llama.llama_model_load_from_file(bytes(path), loading)
        if not self._model:
            raise Unavailable("llama.cpp cannot load this model")
        running = llama.llama_context_default_params()
        room = math.ceil((subject.tokens + new_tokens) / _CACHE_STEP) * _CACHE_STEP
        running.n_seq_max, running.n_ctx = rows, rows * room
        running.n_batch = rows * subject.tokens
        running.n_threads = running.n_threads_batch = torch.get_num_threads()
        running.op_offload = running.offload_kqv = False
        self._context = llama.llama_init_from_model(self._model, running)
        if not self._context:
            raise Unavailable(f"llama.cpp cannot allocate a KV cache for {rows} sequences")
        self._batch = llama.llama_batch_init(running.n_batch, 0, 1)

    def __del__(self) -> None:
        if self._batch:
            self._llama.llama_batch_free(self._batch)
        if self._context:
            self._llama.llama_free(self._context)
        if self._model:
            self._llama.llama_model_free(self._model)

    def reset(self) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), True)

    def decode(self, tokens: Sequence[Sequence[int]], starts: Sequence[int]) -> Any:
        """The logits after each row's tokens, as a NumPy view that the next call overwrites."""
        batch: Any = self._batch
        batch.n_tokens = 0
        for row, (new, start) in enumerate(zip(tokens, starts, strict=True)):
            for offset, token in enumerate(new):
                i = batch.n_tokens
                batch.token[i], batch.pos[i], batch.logits[i] = token, start + offset, offset == len(new) - 1
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
                batch.n_tokens += 1
        if status := self._llama.llama_decode(self._context, batch):
            raise Unavailable(f"llama_decode failed with status {status}")
        logits = ctypes.cast(self._llama.llama_get_logits(self._context), ctypes.POINTER(ctypes.c_float))
        return require("numpy.ctypeslib").as_array(logits, (len(tokens), self._vocabulary))


def _prepared(dtype: torch.dtype, case: TextCase) -> tuple[_Engine, list[list[int]]]:
    """An engine with an empty cache, and the prompts without their padding."""
    engine = kept(_Engine, case.subject, dtype, case.most_rows, case.new_tokens)
    engine.reset()
    batch = case.batch(None)
    return engine, [
        ids[is_real].tolist() for ids, is_real in zip(batch["input_ids"], batch["attention_mask"] > 0, strict=True)
    ]


def _warm_up(dtype: torch.dtype, case: TextCase) -> Turn:
    """It is fed the same tokens as the others."""
    engine, prompts = _prepared(dtype, case)
    logits: list[Tensor] = [torch.tensor(engine.decode(prompts, [0] * case.rows))]
    for step in range(min(WARM_UP_TOKENS, case.new_tokens) - 1):
        logits.append(torch.tensor(engine.decode([[1]] * case.rows, [len(prompt) + step for prompt in prompts])))
    return Turn(None, case.work, engine.note, sample(logits[0], logits[-1]))


def _turn(dtype: torch.dtype, case: TextCase) -> Turn:
    """NumPy picks the tokens, since PyTorch's threads would then spin beside llama.cpp's."""
    engine, prompts = _prepared(dtype, case)
    start = time.perf_counter()
    logits = engine.decode(prompts, [0] * case.rows)
    prefill_end = time.perf_counter()
    for step in range(case.new_tokens - 1):
        logits = engine.decode(logits.argmax(-1)[:, None].tolist(), [len(prompt) + step for prompt in prompts])
    seconds = (time.perf_counter() - prefill_end) / (case.new_tokens - 1)
    return Turn(seconds, {"first_token_seconds": prefill_end - start})


def _in(name: str, colour: str, dtype: torch.dtype) -> Implementation:
    return Implementation(
        f"llama.cpp-{name}",
        colour,
        help=f"llama.cpp, running the same weights in {name}.",
        joins=lambda suite, case: isinstance(case, TextCase),
        why_absent=_why_absent,
        is_reference=True,
        is_traceable=False,
        warm_up=partial(_warm_up, dtype),
        turn=partial(_turn, dtype),
    )


LLAMA_CPP_BF16 = _in("bf16", "#a6761d", torch.bfloat16)
LLAMA_CPP_F16 = _in("f16", "#7570b3", torch.float16)
