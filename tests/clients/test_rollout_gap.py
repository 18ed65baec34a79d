"""In bf16, the sampler and the trainer give a token slightly different log-probs. Fusions must not widen that gap.

The sampler and the forward score the same text, so a gap is rounding alone. `-rP` prints the figures.
"""

import pytest
import torch

import accel
import rollout
from accel._cli import demo_inputs
from accel._models._released import MODEL_TYPES
from helpers import kernel_calls

TEXTS, LENGTH = 6, 32
TEXT, MEDIA = rollout.REQUESTS[0]
NOISE = 1.1


def prompt(processor):
    return dict(processor(text=[TEXT], images=MEDIA["image"], return_tensors="pt"))


def training_forward(model, processor, tokens):
    """The log-probs of the whole vocabulary at each position of `tokens`."""
    inputs = prompt(processor)
    for name, tail in {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "mm_token_type_ids": tokens * 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], tail[None]], 1)
    logits = model.train()(**inputs, use_cache=False).logits.detach()
    return logits[0, -len(tokens) - 1 : -1].float().log_softmax(-1)


def assert_no_wider(what, sample, model, processor, skip=(), most=NOISE):
    """`sample` returns tokens, and the log-probs that it chose them from."""

    def gap(seed):
        tokens, logprobs = sample(seed)
        return (logprobs - training_forward(model, processor, tokens)).abs().mean()

    stock = torch.stack([*map(gap, range(TEXTS))])
    accel.patch_all(skip=["linear", "attention", "varlen_attention", *skip])  # as on a GPU, or a processor with bf16
    with kernel_calls("cpu") as calls:
        patched = torch.stack([*map(gap, range(TEXTS))])
    print(f"{what}: mean gap {stock.mean():.2e} on stock, {patched.mean():.2e} patched; ratios {patched / stock}")
    assert calls["rms_norm"]
    assert patched.mean() <= most * stock.mean()


@pytest.mark.on_demand
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(("skip", "most"), [(["decode_attention"], NOISE), ([], 1.3)], ids=["SDPA", "decode_attention"])
def test_cached_decoding_against_a_full_forward(tmp_path, model_type, skip, most):
    """`decode_attention` does not round its probabilities, so it does not share that error with the forward's SDPA."""
    model, processor = demo_inputs.checkpoint(rollout.save_checkpoint(tmp_path, model_type, 4), torch.bfloat16)

    def sample(seed):
        inputs, tokens = prompt(processor), torch.randint(256, (LENGTH,), generator=torch.Generator().manual_seed(seed))
        output = model.eval().generate(
            **inputs,
            max_new_tokens=LENGTH,
            prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - inputs["input_ids"].shape[1]].item()],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return tokens, torch.cat(output.logits).log_softmax(-1)

    assert_no_wider(f"cache, {model_type}, without {skip}", sample, model, processor, skip, most)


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
        return torch.tensor(output.token_ids), torch.tensor(logprobs)

    try:
        assert_no_wider(f"vLLM, {model_type}", sample, *demo_inputs.checkpoint(folder, torch.bfloat16))
    finally:
        cleanup_dist_env_and_memory()
