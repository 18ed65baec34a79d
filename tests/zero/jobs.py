"""What each rank does: a few steps of a trainer, as a user's script would set them up."""

import contextlib
import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import family_models
import safetensors.torch
import torch
import transformers
from ranks.samples import rows_of, sample
from torch import distributed
from zero import on_cpu

import accel
from accel._loss import _head
from accel._loss._factors import Factors
from accel._models._building import transformers_release
from accel.batching import pack
from helpers import kernel_calls
from shared_batches import saving

STEPS = 3  # ZeRO-3 records its trace in the first, and prefetches by it from then on
KERNELS = {"rms_norm", "add_rms_norm", "add_layer_norm", "rotary_qk", "norm_rotary_qk", "swiglu", "cross_entropy"}
ALL = ("fused_loss", "mixed_batches", "compact")
_AUTO = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
_SIZES = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
# With the usual limits, a tiny model is never released and fits one bucket, which would hide most faults.
_AS_FOR_A_LARGE_MODEL = {"stage3_max_live_parameters": 200_000, "stage3_max_reuse_distance": 0}


@dataclass(frozen=True)
class Job:
    stage: int = 3
    """Of ZeRO. With 0, it is DDP."""
    options: tuple[str, ...] | None = ALL
    """None for stock."""
    contents: tuple[str, ...] = ("group", "padded")
    """Names of batches, which the ranks take in turn."""
    model_type: str = "qwen3_vl"
    reentrant: bool | None = None
    """The kind of gradient checkpointing, if it is on."""
    lora: str | None = None
    """The target modules."""
    saved_modules: tuple[str, ...] = ()
    adapter_dtype: torch.dtype | None = None
    """By default, PEFT's choice."""
    frozen: str | None = None
    tied: bool = False
    bf16: bool = False
    leaves: tuple[str, ...] = ()
    usual_limits: bool = False
    accumulation: int = 1
    chunk_bytes: int = _head.CHUNK_BYTES
    loss: str = "the model's"

    def under_ddp(self):
        """Stock, and without all that should not change the result."""
        same = {"leaves": (), "usual_limits": False, "chunk_bytes": Job.chunk_bytes, "reentrant": None}
        return replace(self, stage=0, options=None, bf16=False, adapter_dtype=None, **same)

    def ds_config(self):
        sizes = _SIZES if self.stage == 3 else _SIZES[:1]
        zero = {"stage": self.stage, "contiguous_gradients": True, **dict.fromkeys(sizes, "auto")}
        zero |= {} if self.usual_limits else _AS_FOR_A_LARGE_MODEL
        zero |= {"leaf_module": {"classes": list(self.leaves)}} if self.leaves else {}
        return {"zero_optimization": zero, "bf16": {"enabled": "auto"}, **dict.fromkeys(_AUTO, "auto")}

    def batch(self, index):
        name = self.contents[index % len(self.contents)]
        if name.startswith("packed"):
            samples = [sample(self.model_type, each, seed) for seed, each in enumerate(name.split()[1:])]
            return pack(samples, family_models.config(self.model_type))
        batch = rows_of(self.model_type, name.removeprefix("unlabelled "))
        if name.startswith("unlabelled"):
            batch["labels"].fill_(-100)
        return batch | {"use_cache": False}


class _Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        first = distributed.get_rank()
        batches = [self.job.batch(first + index) for index in range(STEPS * self.job.accumulation)]
        return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)

    def compute_loss(self, model, inputs, **options):
        torch.manual_seed(0)
        loss = _LOSSES[self.job.loss](self, model, inputs, **options)
        self.after_the_forward()
        return loss


def _by_logprobs(trainer, model, inputs, **_):
    if trainer.job.options is not None:
        return -accel.token_logprobs(model, **inputs).logprobs.mean()
    logits = model(**inputs).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.mT, inputs["labels"][:, 1:], reduction="none").mean()


def _by_trls_head(trainer, model, inputs, **_):
    return model(**inputs, fused_lm_head=True).loss


_LOSSES = {"the model's": transformers.Trainer.compute_loss, "log-probs": _by_logprobs, "TRL's": _by_trls_head}


@contextlib.contextmanager
def as_in_a_new_process(options):
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    on_cpu.install()
    transformers.utils.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"))
        stack.enter_context(mock.patch.object(torch.nn.functional, "linear", torch.nn.functional.linear))
        stack.callback(AcceleratorState._reset_state, True)
        stack.callback(unset_hf_deepspeed_config)
        stack.callback(accel.unpatch_all)
        if options is not None:
            accel.patch_all(strict=True, **dict.fromkeys(options, True))
        yield


@contextlib.contextmanager
def _trainer(job):
    chunks = mock.patch.object(_head, "CHUNK_BYTES", job.chunk_bytes)
    with as_in_a_new_process(job.options), tempfile.TemporaryDirectory() as folder, chunks:
        _save_checkpoint(job, folder)
        arguments = _arguments(job, folder)  # first, so that `from_pretrained` builds the model under zero.Init
        trainer = _Trainer(_load(job, folder), arguments)
        trainer.job = job
        trainer.remove_callback(transformers.PrinterCallback)
        yield trainer


def _save_checkpoint(job, folder):
    model = family_models.build(job.model_type)
    if "moe" in job.model_type:
        model.config.get_text_config().output_router_logits = True
    if job.tied:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
        model.lm_head.weight = model.get_input_embeddings().weight
    with mock.patch.object(distributed, "is_initialized", return_value=False):  # so that each rank writes its own
        model.save_pretrained(folder)
    if "moe" in job.model_type and transformers_release() >= (5, 0):  # zero.Init loads only the released layout
        weights = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
        safetensors.torch.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


def _arguments(job, folder):
    wrapper = {"deepspeed": job.ds_config()} if job.stage else {"use_cpu": True, "ddp_find_unused_parameters": True}
    return transformers.TrainingArguments(
        folder,
        optim="sgd",  # since Adam would hide a gradient of the wrong scale
        learning_rate=0.5,
        max_steps=STEPS,
        gradient_accumulation_steps=job.accumulation,
        bf16=job.bf16,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **wrapper,
    )


def _load(job, folder):
    dtype = torch.bfloat16 if job.bf16 else torch.float32
    model = family_models.model_class(job.model_type).from_pretrained(folder, dtype=dtype)
    assert hasattr(model.lm_head.weight, "ds_id") == (job.stage == 3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not job.frozen or job.frozen not in name)
    if job.reentrant is not None:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": job.reentrant})
    if job.loss == "TRL's":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    if job.lora:
        from lora_models import adapted

        model.enable_input_require_grads()
        model = adapted(model, target_modules=job.lora, modules_to_save=list(job.saved_modules))
        for weight in filter(lambda weight: job.adapter_dtype and weight.requires_grad, model.parameters()):
            weight.data = weight.data.to(job.adapter_dtype)
    return model


def trained_weights(model):
    from deepspeed import zero

    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with zero.GatheredParameters([weight for weight in trained.values() if hasattr(weight, "ds_id")]):
        return {name: weight.detach().float().clone() for name, weight in trained.items()}


@contextlib.contextmanager
def watching(model):
    """Yields what must be the same on all ranks, and a count of the weights that are released and yet in memory."""
    from deepspeed.runtime.zero import partition_parameters, partitioned_param_coordinator

    names = {each: name for name, each in [*model.named_modules(), *model.named_parameters()]}
    seen, released = SimpleNamespace(order=[], head_rows=0), []

    def before(owner, name, note):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **more: (note(*args, **more), original(*args, **more))[1])

    def step(kind):
        return lambda _, module, forward: seen.order.append((kind, names[module], forward))

    def free(weight):
        released.append((weakref.ref(weight.untyped_storage()), weight.numel()))

    def count_rows(factors):
        seen.head_rows += factors.hidden.shape[:-1].numel()

    seen.kept = lambda: sum(size for storage, size in released if storage() is not None)
    coordinator = partitioned_param_coordinator.PartitionedParameterCoordinator
    with contextlib.ExitStack() as stack:
        stack.enter_context(before(coordinator, "fetch_sub_module", step("fetch")))
        stack.enter_context(before(coordinator, "release_sub_module", step("release")))
        stack.enter_context(before(partition_parameters, "free_param", free))
        stack.enter_context(before(Factors, "logits", count_rows))
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.register_post_accumulate_grad_hook(lambda weight: seen.order.append(("gradient", names[weight])))
        yield seen


def fallbacks():
    return {(each.name, each.cause, each.subject) for each in accel.status().fallbacks if each.cause != "no gain"}


def train(job):
    with _trainer(job) as trainer:
        start, kept = trained_weights(trainer.model), []
        with watching(trainer.model) as seen, kernel_calls("cpu") as calls, saving() as saved:
            trainer.after_the_forward = lambda: kept.append(seen.kept())
            trainer.train()
        logs = [each for each in trainer.state.log_history if "loss" in each]
        if job.stage:
            trainer.model_wrapped.empty_partition_cache()
        return SimpleNamespace(
            losses=torch.tensor([each["loss"] for each in logs]),
            updates={name: weight - start[name] for name, weight in trained_weights(trainer.model).items()},
            order=seen.order,
            kept=max(kept),
            head_rows=seen.head_rows,
            calls=calls,
            saved=saved,
            fallbacks=fallbacks(),
        )


def generate(job):
    """After training, as a trainer's evaluation does. The first rank is done before the second."""
    with _trainer(job) as trainer:
        trainer.after_the_forward = lambda: None
        trainer.train()
        rank = distributed.get_rank()
        prompts = {name: value for name, value in job.batch(rank).items() if torch.is_tensor(value)}
        del prompts["labels"]
        accel.reset_status()
        with kernel_calls("cpu") as calls:
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            output = trainer.model.eval().generate(**prompts, max_new_tokens=2 + 2 * rank, **options)
        return SimpleNamespace(
            tokens=output.sequences, logits=torch.stack(output.logits), calls=calls, fallbacks=fallbacks()
        )
