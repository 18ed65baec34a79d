"""A few steps with a frozen vision encoder, in which the ranks hit and miss at different times."""

import contextlib
import functools
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import family_models
import torch
from ranks.jobs import collectives
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, init_device_mesh

import accel
from helpers import fallbacks
from shared_batches import batch_of, labels_of

# For each rank, the images of each step. In the second only rank 0 hits, and in the third only rank 1.
IMAGES = ("cat", "cat", "cat dog"), ("dog", "flag", "flag")
ONE_HAS_NONE = ("cat", "cat", "cat dog"), ("", "flag", "")
SHARED = (("cat dog", "cat flag", "cat dog"),) * 2


@dataclass(frozen=True)
class Job:
    how: str
    """Words that say how the model is wrapped."""
    images: tuple = IMAGES
    input_gradients: bool = False
    reentrant: bool | None = None
    """The kind of gradient checkpointing, if it is on."""
    event: str | None = None
    """What happens on rank 1 alone, in the second step."""
    scores_first: bool = False
    """Whether each step begins with a forward without gradients."""
    frozen: bool = True
    model_type: str = "qwen3_vl"

    def model(self):
        model = family_models.build(self.model_type).train()
        model.model.visual.requires_grad_(not self.frozen)
        if self.reentrant is not None:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": self.reentrant})
        if self.input_gradients:
            model.model.visual._input_embed_layer = "patch_embed"  # as in Qwen2-VL, so the backward passes the encoder
            model.enable_input_require_grads()
        elif hasattr(model, "_require_grads_hook"):
            model.disable_input_require_grads()
        return model

    def batch(self, step):
        batch = batch_of([[1, *self.images[distributed.get_rank() % 2][step].split(), 2, 3 + step]])
        return batch | {"labels": labels_of(batch), "use_cache": False}

    def patch(self, reuse):
        accel.unpatch_all()
        accel.reuse.clear()
        accel.reset_status()
        is_mixed = self.images == ONE_HAS_NONE
        if reuse:
            accel.patch_all(reuse=True, mixed_batches=is_mixed, strict=True)
        elif is_mixed:  # on which stock hangs
            accel.patch_all(only="mixed_batches", mixed_batches=True, strict=True)


def wrap(model, how):
    tower, layers = model.model.visual, model.model.language_model.layers
    if how == "DDP":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    if "checkpoint wrappers" in how:
        for block in tower.blocks:
            block.mlp = checkpoint_wrapper(block.mlp)
    inner = [*tower.blocks] if "by block" in how else [tower] if "whole encoder" in how else []
    inner += [tower.pos_embed, tower.patch_embed, tower.merger, tower] if "small units" in how else []
    if "FSDP1" in how:
        policy = ModuleWrapPolicy({type(each) for each in (*inner, *layers)})
        options = {"device_id": torch.device("cpu"), "use_orig_params": "flat" not in how}
        if "flat" in how:  # transformers 5 needs one parameter, for the encoder's dtype
            options["ignored_states"] = [tower.pos_embed.weight.requires_grad_(False)]
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    size = distributed.get_world_size()
    shape = {"mesh_shape": (2, size // 2), "mesh_dim_names": ("replicas", "shards")} if "HSDP" in how else {}
    options = {"mesh": init_device_mesh("cpu", **{"mesh_shape": (size,)} | shape)}
    options |= {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)} if "bf16" in how else {}
    options |= {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)} if "offloaded" in how else {}
    options |= {"reshard_after_forward": False} if "left gathered" in how else {}
    if "grouped" in how:
        inner = [inner]
    for unit in (*inner, *layers, model):
        fsdp.fully_shard(unit, **options)
    if "prefetching" in how:
        for unit, following in zip([model, *inner], [*inner, layers[0]], strict=True):
            unit.set_modules_to_forward_prefetch([following])
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # as stock's do
    return model


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def _no_budget(tower):
    accel.reuse.set_budget(host_gib=0)
    yield
    accel.reuse.set_budget(host_gib=4)


def _write(tower):
    local(tower.blocks[0].mlp.linear_fc2.weight).data.neg_()
    return contextlib.nullcontext()


class _Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


EVENTS = {
    "no budget": _no_budget,
    "a hook": lambda tower: tower.blocks[0].mlp.register_forward_hook(lambda _, args, output: 2 * output),
    "a function mode": lambda tower: _Watching(),
    "a write": _write,
}


def happening(event, tower, step):
    return EVENTS[event](tower) if event and step == distributed.get_rank() == 1 else contextlib.nullcontext()


def stock_and_reusing(program):
    """`program(job)` yields the results of each step."""

    @functools.wraps(program)
    def both(job):
        job.patch(reuse=False)
        expected = list(program(job))
        job.patch(reuse=True)
        results, encoded = [], [0]
        for result in program(job):
            results.append(result)
            encoded.append(accel.status().reuse.images_encoded)
        encoded = torch.tensor(encoded).diff().tolist()
        hits = accel.status().reuse.encoder_hits
        return SimpleNamespace(results=results, stock=expected, encoded=encoded, hits=hits, causes=fallbacks("reuse"))

    return both


@stock_and_reusing
def train(job):
    model = job.model()
    tower, wrapped = model.model.visual, wrap(model, job.how)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    for step in range(3):
        batch = job.batch(step)
        sharing = accel.parallel.share_vision(model, batch) if job.images == SHARED else contextlib.nullcontext(batch)
        with sharing as batch, happening(job.event, tower, step):
            with torch.no_grad():
                scores = wrapped(**batch).loss if job.scores_first else None
            loss = wrapped(**batch).loss
            loss.backward()
        gradients = [local(each.grad).flatten() for each in wrapped.parameters() if each.grad is not None]
        yield loss.detach(), scores, torch.cat(gradients)
        optimizer.step()
        optimizer.zero_grad()


@stock_and_reusing
def generate(job):
    """Rank 0 is done first, and has to keep stepping."""
    model = job.model().eval()
    wrapped = wrap(model, job.how)
    with torch.no_grad():
        wrapped(**job.batch(0))  # FSDP's root has to be called first
    for step in range(3):
        prompt = {name: value for name, value in job.batch(step).items() if name not in ("labels", "use_cache")}
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "synced_gpus": True}
        with happening(job.event, model.model.visual, step):
            output = model.generate(**prompt, max_new_tokens=2 + distributed.get_rank(), **options)
        yield torch.stack(output.logits)


@stock_and_reusing
@torch.no_grad()
def score_unequally_often(job):
    """After the first forward the weights stay gathered, and rank 1 stops."""
    model = wrap(job.model(), job.how)
    for step in range(1 if distributed.get_rank() else 3):
        yield model(**job.batch(step)).logits


def collectives_of_a_step(job, reuse):
    job.patch(reuse)
    model = wrap(job.model(), job.how)
    model(**job.batch(0)).loss.backward()
    with collectives() as started:
        model(**job.batch(1)).loss.backward()
    return started
