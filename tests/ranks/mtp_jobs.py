"""What the ranks do with Qwen3.5's MTP head."""

import os
from unittest import mock

import mtp_models
from ranks import jobs
from torch import distributed

import accel
from helpers import fallbacks

LABELS = 20  # as `num_items_in_batch`


def _trainable(source, lora=False, **options):
    accel.patch_all(strict=True, mixed_batches=True)
    model = mtp_models.load(source).train()
    accel.speculation.train_mtp(model, **options)
    return _adapted(model) if lora else model


def _adapted(model):
    import peft

    config = peft.LoraConfig(target_modules=r".*layers\.\d+\.\w+\.\w+_proj", init_lora_weights=False)
    return mtp_models.family_models.randomised(lambda: peft.get_peft_model(model, config)).train()


def gradients(source, how, **options):
    """Of the sum over the ranks. The first has two micro-batches of its own, and the second a sample twice."""
    model, (first, second, third) = _trainable(source, **options), mtp_models.samples()
    wrapped = jobs.distribute(model, how) if how else model
    batches = [[first, third], [second, second]]
    for _ in range(2):  # DDP finds an unused parameter only in the next step
        model.zero_grad()
        if how:
            (2 * accel.speculation.mtp_loss(wrapped, batches[distributed.get_rank()], LABELS)).backward()
        else:
            accel.speculation.mtp_loss(model, [*batches[0], *batches[1]], LABELS).backward()
    synced = {name: tensor.clone() for name, tensor in accel.vllm_weights(wrapped) if "mtp" in name}
    return mtp_models.gradients(model.named_parameters()), synced, fallbacks("token_logprobs") | fallbacks("mtp")


def with_trainer(source, folder, options):
    """One step of SGD under FSDP2. With None for the `options` of `train_mtp`, the head is only kept."""
    import transformers
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    accel.patch_all(strict=True, mixed_batches=True)
    model = mtp_models.load(source) if options is None else _trainable(source, **options)
    settings = {"max_steps": 1, "save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "per_device_train_batch_size": 1}
    settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    samples = mtp_models.samples()
    try:
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
            arguments = transformers.TrainingArguments(folder, **settings)
            PartialState().distributed_type = DistributedType.MULTI_GPU  # or accelerate would use DDP on the CPU
            trainer = transformers.Trainer(model, arguments, lambda rows: samples[rows[0]], train_dataset=range(2))
            trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return hasattr(model.lm_head.weight, "full_tensor"), fallbacks("token_logprobs") | fallbacks("mtp")
