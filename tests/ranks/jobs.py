"""What the ranks do, and the same work by stock in one process."""

import contextlib
import os
import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import family_models
import pytest
import torch
from ranks.samples import rows_of, sample
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import accel
import rollout
from accel._loss import _head
from helpers import TESTS, fallbacks, kernel_calls
from rigs import streams
from shared_batches import saving

EXAMPLES = TESTS.parent / "examples"
_UNITS = ("DecoderLayer", "VisionBlock", "AudioEncoderLayer")
_SMALL_UNITS = (*_UNITS, "PatchMerger", "VisionModel", "VisionEncoder", "AudioEncoder")


@dataclass(frozen=True)
class Job:
    contents: tuple[str, ...]
    """Of the batches, which the ranks take in turn: each gets another in the second step."""
    model_type: str = "qwen3_vl"
    trained: str = ""
    """What the names of the trained parameters hold."""
    checkpointing: bool | None = None
    """Its `use_reentrant`, if it is on."""
    idle_experts: bool = False
    patches: dict = field(default_factory=lambda: {"mixed_batches": True})

    def model(self):
        model = family_models.build(self.model_type).train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self.trained in name)
        if self.idle_experts:
            for name, module in model.named_modules():
                if hasattr(module, "top_k"):
                    module.top_k = 1
                if name.endswith("mlp.gate"):  # its one weight is then always 1, and its gradient only rounding
                    module.requires_grad_(False)
        if self.checkpointing is not None:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": self.checkpointing})
        return model

    def batch(self, index):
        index %= len(self.contents)
        return sample(self.model_type, self.contents[index], seed=index) | {"use_cache": False}

    def loss(self, model, batch, patched):
        return model(**batch).loss


@dataclass(frozen=True)
class SharedSequence(Job):
    """The ranks have the same batch, and each the loss of its own half, as under sequence parallelism."""

    def batch(self, index):
        batch = super().batch(0)
        labels = batch["input_ids"] % 200
        labels.tensor_split(2, dim=1)[index % 2].fill_(-100)
        return batch | {"labels": labels}


@dataclass(frozen=True)
class Head(Job):
    """The fused loss, or else a loss that weighs each token's log-prob and entropy differently."""

    logprobs: bool = False
    chunk_bytes: int = _head.CHUNK_BYTES
    unlabelled: int | None = None
    """The batch that has no label."""
    patches: dict = field(default_factory=lambda: {"mixed_batches": True, "fused_loss": True})

    def batch(self, index):
        batch = super().batch(index)
        if index % len(self.contents) == self.unlabelled:
            batch["labels"].fill_(-100)
        return batch

    def loss(self, model, batch, patched):
        with mock.patch.object(_head, "CHUNK_BYTES", self.chunk_bytes):
            if not self.logprobs:
                output = model(**batch, num_items_in_batch=10)  # or stock would divide by no labels
                assert (output.logits is None) == patched
                return output.loss
            if patched:
                found = accel.token_logprobs(model, temperature=0.7, entropy=True, **batch)
                each = found.logprobs + found.entropy
            else:
                labels = batch["labels"][:, 1:]
                policy = torch.distributions.Categorical(logits=model(**batch).logits[:, :-1] / 0.7)
                each = (policy.log_prob(labels.clamp(min=0)) + policy.entropy()) * (labels >= 0)
        return (each * torch.linspace(1, 2, each.shape[1])).sum()


@dataclass(frozen=True)
class Adapted(Job):
    """LoRA with dropout, also on the head. A batch has the same masks wherever it runs."""

    patches: dict = field(default_factory=lambda: {"fused_loss": True})

    def model(self):
        from lora_models import adapted  # which needs PEFT

        targets = r".*layers\.\d+\.\w+\.\w+_proj|.*\.qkv|lm_head"
        return adapted(super().model(), target_modules=targets, lora_dropout=0.1).train()

    def loss(self, model, batch, patched):
        torch.manual_seed(int(batch["input_ids"].sum()))
        return model(**batch).loss


@dataclass(frozen=True)
class Compact(Job):
    """`contents` names batches of several rows."""

    patches: dict = field(default_factory=lambda: {"compact": True})

    def batch(self, index):
        return rows_of(self.model_type, self.contents[index % len(self.contents)]) | {"use_cache": False}

    def loss(self, model, batch, patched):
        return model(**batch, **{"output_router_logits": True} if "moe" in self.model_type else {}).loss


@dataclass(frozen=True)
class CompactAdapted(Compact):
    def model(self):
        from lora_models import adapted  # which needs PEFT

        return adapted(super().model(), target_modules=r".*layers\.\d+\.\w+\.\w+_proj|.*\.qkv").train()


def gradients(model):
    def whole(gradient):
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.clone()

    # The softmax cancels a bias on the audio tower's keys, so its gradient is only rounding.
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and "k_proj.bias" not in name}
    return {name: torch.zeros(p.shape) if p.grad is None else whole(p.grad) for name, p in trained.items()}


def in_one_process(job):
    """Stock's loss for each batch, and the gradients of their mean."""
    model = job.model()
    losses = torch.stack([job.loss(model, job.batch(index), False) for index in range(2)])
    losses.mean().backward()
    return SimpleNamespace(losses=losses.detach(), gradients=gradients(model))


def distribute(model, how):
    if how == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    options = {"mesh": init_device_mesh("cpu", (distributed.get_world_size(),))}
    if "bf16" in how:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    units = _SMALL_UNITS if "small" in how else _UNITS
    units += ("TextModel",) if "text model" in how else ()
    for name, module in reversed(list(model.named_modules())):
        is_adapter = name.endswith(("lora_A.default", "lora_B.default"))
        is_alone = ("head" in how and module is model.lm_head) or ("adapters" in how and is_adapter)
        is_alone |= "embeddings" in how and name.endswith("embed_tokens")
        if type(module).__name__.endswith(units) or is_alone:
            fully_shard(module, **options)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # as stock's do
    return fully_shard(model, **options, reshard_after_forward="resharded" in how)


@contextlib.contextmanager
def collectives():
    """Yields a list, which on exit holds those that were started, in order, and the FSDP2 units that they were for."""
    started = []
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as recording:
        yield started
    events = sorted(recording.kineto_results.events(), key=lambda event: event.start_ns())
    wanted = ("c10d::", "FSDP::all_gather", "FSDP::post_backward_reduce")
    started += [(event.name(), event.shapes()) for event in events if event.name().startswith(wanted)]


def loss_fallbacks():
    return fallbacks("fused_loss") | fallbacks("token_logprobs")


def train(job, how):
    """Two steps, since DDP finds an unused parameter only in the next. The second is reported."""
    accel.patch_all(**job.patches, strict=True)
    model = job.model()
    wrapped = distribute(model, how)
    for step, watch in ((1, contextlib.nullcontext), (0, collectives)):
        model.zero_grad()
        batch = job.batch(distributed.get_rank() + step)
        shared = isinstance(job, SharedSequence)
        sharing = accel.parallel.share_vision(wrapped, batch) if shared else contextlib.nullcontext(batch)
        with kernel_calls("cpu") as calls, saving() as saved, watch() as forward, sharing as batch:
            loss = job.loss(wrapped, batch, True)
        with watch() as backward:
            loss.backward()
    return SimpleNamespace(
        loss=loss.detach(),
        gradients=gradients(model),
        without_gradient=[name for name, p in model.named_parameters() if p.requires_grad and p.grad is None],
        forward=forward,
        backward=backward,
        calls=calls,
        saved=saved,
        fallbacks=fallbacks(),
        loss_fallbacks=loss_fallbacks(),
        patches={name: len(batch[name]) for name in batch if name.startswith("pixel_values")},
    )


def train_adapters(job, how, patched):
    """Two steps, as above. Also returns the fused nodes of the second."""
    from lora_models import fused_nodes

    accel.patch_all(**job.patches, strict=True) if patched else accel.unpatch_all()
    model = job.model()
    wrapped = distribute(model, how)
    for step in (1, 0):
        model.zero_grad()
        loss = job.loss(wrapped, job.batch(distributed.get_rank() + step), patched)
        nodes = fused_nodes(loss)
        loss.backward()
    return SimpleNamespace(
        gradients=gradients(model), nodes=nodes, lora_fallbacks=fallbacks("lora"), loss_fallbacks=loss_fallbacks()
    )


def train_offloaded(job, how):
    """Two steps with the tower's activations offloaded, on the rig of streams, and the same without."""
    accel.patch_all(**job.patches, strict=True)

    def steps(how, offload):
        model = job.model()
        wrapped = distribute(model, how) if how else model
        if offload:
            accel.parallel.offload_activations(model.model.visual)
        with streams.device() as rig:
            for step in (1, 0):
                job.loss(wrapped, job.batch(distributed.get_rank() + step), True).backward()
        return gradients(model), rig

    (expected, _), (found, rig), (_, unwrapped) = steps(how, False), steps(how, True), steps(None, True)
    return SimpleNamespace(
        gradients=found, expected=expected, races=rig.races, copied=rig.copied, copied_unwrapped=unwrapped.copied
    )


def evaluate(job):
    accel.patch_all(**job.patches, strict=True)
    model = distribute(job.model(), "fsdp").eval()
    with torch.no_grad(), collectives() as forward:
        loss = job.loss(model, job.batch(distributed.get_rank()), True)
    return loss, forward


def errors_of_forwards(job):
    """Of three in a row, with None for one that ran."""
    accel.patch_all(**job.patches)
    model, batch = job.model(), family_models.batch(job.model_type)

    def error():
        try:
            model(**batch)
        except RuntimeError as raised:
            return str(raised)

    return [error() for _ in range(3)]


def tensor_parallel(job, folder, patched):
    """By transformers' own plan. Both ranks have the same batch."""
    from transformers import AutoModelForImageTextToText
    from transformers.distributed import DistributedConfig

    accel.patch_all(**job.patches, strict=True) if patched else accel.unpatch_all()
    plan = DistributedConfig(tp_size=distributed.get_world_size())
    model = AutoModelForImageTextToText.from_pretrained(folder, distributed_config=plan).train()
    with kernel_calls("cpu") as calls:
        loss = job.loss(model, job.batch(0), patched)
    loss.backward()
    with torch.no_grad():  # where transformers works on local shards instead
        logits = model.eval()(**job.batch(0)).logits
    return SimpleNamespace(
        results={"loss": loss.detach(), "logits": logits, **gradients(model)},
        sharded=[name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)],
        calls=calls,
        fallbacks=fallbacks(),
        loss_fallbacks=loss_fallbacks(),
    )


def log_when_split(folder):
    """What `MFUCallback` logs under transformers' tensor parallelism, with a step of one second."""
    import transformers
    from transformers.distributed import DistributedConfig

    accel.unpatch_all()  # an earlier job's fused loss would count one row less
    os.environ["LOCAL_WORLD_SIZE"] = "2"  # which tells accelerate that there is one host
    plan, ids = DistributedConfig(tp_size=2), torch.arange(8)[None]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, distributed_config=plan)
    arguments = transformers.TrainingArguments(
        folder, max_steps=1, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, max_grad_norm=0
    )
    callbacks = [accel.flops.MFUCallback(peak_tflops=1)]
    clock = SimpleNamespace(perf_counter=iter([0, 1]).__next__)
    with mock.patch("accelerate.ParallelismConfig._validate_accelerator"):  # which takes any device but the CPU
        trainer = transformers.Trainer(
            model, arguments, lambda _: {"input_ids": ids, "labels": ids}, train_dataset=[0] * 16, callbacks=callbacks
        )
    with mock.patch("accel.flops._callback.time", clock):
        trainer.train()
    return trainer.state.log_history[0]


def second_derivative(shared):
    """By a weight of the tower, and then by the head. Every rank has the same batch."""
    accel.unpatch_all()
    model, batch = family_models.build("qwen3_vl", "eager"), Job(("image image",)).batch(0)
    with accel.parallel.share_vision(model, batch) if shared else contextlib.nullcontext(batch) as mine:
        loss = model(**mine).loss
    weight = model.model.visual.merger.linear_fc2.weight
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    return torch.autograd.grad(gradient.sum(), model.lm_head.weight)[0]


def misuse_share_vision(mistake):
    """The error that this rank gets, and the number of hooks that stay on the tower."""
    job, rank = Job(("image image video",)), distributed.get_rank()
    model, batch = job.model(), job.batch(0)
    hooks = len(model.model.visual._forward_hooks) + len(model.model.visual._forward_pre_hooks)
    if mistake == "other pixels":
        batch["pixel_values"] += rank
    elif mistake == "text on one rank" and rank:
        batch = sample(job.model_type, "text")
    elif mistake == "too few patches":
        batch["pixel_values"] = batch["pixel_values"][1:]
    try:
        with accel.parallel.share_vision(model, batch) as share:
            if mistake == "nested":
                accel.parallel.share_vision(model, batch).__enter__()
            model(**(batch if mistake == "the whole batch" else share))
    except (ValueError, RuntimeError) as error:
        return str(error), len(model.model.visual._forward_hooks) + len(model.model.visual._forward_pre_hooks) - hooks


def example(*arguments):
    """Its losses, and the calls that the kernels served."""
    with pytest.MonkeyPatch.context() as patch, kernel_calls("cpu") as calls:
        patch.syspath_prepend(EXAMPLES)
        import finetune

        losses = finetune.train(finetune.parse(arguments), torch.device("cpu"))
    return losses, calls


def weights_for_vllm_when_split(folder):
    """The error that this rank gets."""
    from transformers import AutoModelForImageTextToText
    from transformers.distributed import DistributedConfig

    model = AutoModelForImageTextToText.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    try:
        accel.vllm_weights(model)
    except ValueError as error:
        return str(error)


def weights_for_vllm(how):
    model = rollout.trained(family_models.build("qwen3_vl_moe"), experts=True)
    return dict(accel.vllm_weights(distribute(model, how) if how else model))
