"""In bf16, the sampler and the trainer give a token slightly different log-probs. Fusions must not widen that gap.

The sampler and the forward score the same text, so a gap is rounding alone. `-rP` prints the figures.
"""

import numpy as np
import pytest
import torch

import accel
import rollout
from accel._cli import demo_inputs
from accel._models._released import MODEL_TYPES
from helpers import kernel_calls

LENGTH = 32
TEXT, MEDIA = rollout.REQUESTS[0]
AS_ON_A_GPU = ["linear", "attention", "varlen_attention"]  # and on a CPU with bf16 instructions


def training_forward(model, inputs, tokens):
    """The log-probs of the whole vocabulary at each position of `tokens`, which follow the prompts."""
    tails = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "mm_token_type_ids": tokens * 0}
    inputs = {name: torch.cat([t, tails[name]], 1) if name in tails else t for name, t in inputs.items()}
    logits = model.train()(**inputs, use_cache=False).logits.detach()
    return logits[:, -tokens.shape[1] - 1 : -1].float().log_softmax(-1)


def gaps(sample, seeds, model):
    """For each text. `sample` returns a batch of prompts, its tokens, and the log-probs that it chose them from."""

    def of_batch(seed):
        inputs, tokens, logprobs = sample(seed)
        return (logprobs - training_forward(model, inputs, tokens)).abs().mean((1, 2))

    return torch.cat([*map(of_batch, range(seeds))])


def assert_no_wider(what, stock, patched, most):
    ratio = patched.mean() / stock.mean()
    noise = (patched - ratio * stock).std() / len(stock) ** 0.5 / stock.mean()
    print(f"{what}: {stock.mean():.2e} on stock, {patched.mean():.2e} patched, a ratio of {ratio:.3f} ± {noise:.3f}")
    assert ratio <= most


@pytest.mark.on_demand
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(("words", "rows"), [(0, 32), (300, 8)], ids=["short prompts", "long prompts"])
def test_cached_decoding_against_a_full_forward(tmp_path, model_type, words, rows):
    """A long prompt is more than one of SDPA's blocks of keys."""
    model, processor = demo_inputs.checkpoint(rollout.save_checkpoint(tmp_path, model_type, 4), torch.bfloat16)

    def sample(seed):
        random = np.random.default_rng(seed)
        images = [random.integers(256, size=image.shape, dtype=np.uint8) for image in MEDIA["image"] * rows]
        texts = [" ".join(random.choice(list("abcdefghijklmnop"), words)) + TEXT for _ in range(rows)]
        inputs = processor(text=texts, images=images, return_tensors="pt")
        tokens, prompt_length = torch.tensor(random.integers(256, size=(rows, LENGTH))), inputs["input_ids"].shape[1]
        output = model.eval().generate(
            **inputs,
            max_new_tokens=LENGTH,
            prefix_allowed_tokens_fn=lambda row, ids: [tokens[row, len(ids) - prompt_length].item()],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return inputs, tokens, torch.stack(output.logits, 1).log_softmax(-1)

    stock = gaps(sample, 4, model)
    for skip in (AS_ON_A_GPU, []):
        accel.patch_all(skip=skip)
        with kernel_calls("cpu") as calls:
            patched = gaps(sample, 4, model)
        assert calls["decode_attention"]
        assert_no_wider(f"cache, {model_type}, {words} words, without {skip}", stock, patched, 1.05)


@pytest.mark.on_demand
@pytest.mark.rig("vllm")
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_vllm_against_the_training_forward(tmp_path, monkeypatch, model_type):
    from vllm import SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    if rollout.is_vllm_0_23():
        pytest.skip("on a CPU, it cannot seed a request whose prompt is cut into chunks")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    # Interpreted, vLLM's kernel for the position embeddings gives NaN in bf16.
    monkeypatch.setattr("vllm.model_executor.models.qwen3_vl.HAS_TRITON", False)
    folder = rollout.save_checkpoint(tmp_path, model_type, 4)
    llm = rollout.start(folder, dtype="bfloat16", max_logprobs=-1)

    def sample(seed):
        options = SamplingParams(seed=seed, max_tokens=LENGTH, allowed_token_ids=list(range(256)), logprobs=-1)
        output = llm.generate([{"prompt": TEXT, "multi_modal_data": MEDIA}], options, use_tqdm=False)[0].outputs[0]
        logprobs = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
        inputs = processor(text=[TEXT], images=MEDIA["image"], return_tensors="pt")
        return inputs, torch.tensor([output.token_ids]), torch.tensor([logprobs])

    try:
        model, processor = demo_inputs.checkpoint(folder, torch.bfloat16)
        stock = gaps(sample, 6, model)
        accel.patch_all(skip=AS_ON_A_GPU)
        with kernel_calls("cpu") as calls:
            patched = gaps(sample, 6, model)
        assert calls["rms_norm"]
        assert_no_wider(f"vLLM, {model_type}", stock, patched, 1.1)
    finally:
        cleanup_dist_env_and_memory()
