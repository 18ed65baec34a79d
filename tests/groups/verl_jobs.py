"""verl's real trainers, worker and engine, without Ray. Each rank plays the trainer too, and is one of its workers."""

import contextlib
import functools
import importlib
import pickle
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import distributed

import accel
from accel._report._record import record
from accel.benchmarks.suites.trainers import _verl_actor as actor
from helpers import fallbacks
from rigs import flash_attn

PROMPTS, ANSWERS = 8, 3
ROW_BY_ROW = ("prompts", "responses", "response_mask", "input_ids", "position_ids")


def verl(name):
    actor.engines()
    return importlib.import_module(f"verl.{name}")


def tables():
    return verl("utils.tensordict_utils")


def jagged(rows):
    return tables().nested_tensor_from_tensor_list(list(rows))


class Queue:
    """The rows of the default trainer. TransferQueue keeps them in Ray's actors."""

    def __init__(self):
        self.rows = {}

    def kv_batch_get(self, keys, partition_id, select_fields=None):
        columns = {name: [self.rows[key][name] for key in keys] for name in select_fields or self.rows[keys[0]]}
        return tables().get_tensordict({n: jagged(c) if torch.is_tensor(c[0]) else c for n, c in columns.items()})

    def kv_batch_put(self, keys, partition_id, fields):
        for name in fields.keys():  # noqa: SIM118
            for key, value in zip(keys, fields[name].unbind(), strict=True):
                self.rows[key][name] = value
        return self.batch.select_keys(keys)


class Workers:
    """What a `RayWorkerGroup` does: it cuts the batch, calls the workers, and joins their outputs."""

    def __init__(self, worker, queue):
        size = worker.engine.get_data_parallel_size()
        self.worker, self.queue, self._dispatch_info = worker, queue, {}
        self._query_dispatch_info = lambda role: list(range(size))
        self.compute_log_prob = self.compute_ref_log_prob = functools.partial(self.call, "infer_batch")
        self.update_actor = functools.partial(self.call, "train_mini_batch")

    def call(self, method, batch):
        engine, data = self.worker.engine, batch
        if is_keyed := hasattr(batch, "tags"):
            data = tables().assign_non_tensor(self.queue.kv_batch_get(batch.keys, "train"), **batch.extra_info)
        mine = verl("protocol").BatchData(data).chunk(engine.get_data_parallel_size())[engine.get_data_parallel_rank()]
        outputs = [None] * distributed.get_world_size()
        distributed.all_gather_object(outputs, getattr(self.worker, method)(pickle.loads(pickle.dumps(mine))))
        output = verl("protocol").BatchData([each for each in outputs if each is not None]).concat()
        if is_keyed and output.batch_size:
            return self.queue.kv_batch_put(batch.keys, "train", output.exclude("metrics"))
        return output


def new_worker(engine, loss):
    kind = verl("workers.engine_workers").TrainingWorker
    worker = kind.__new__(kind)
    counter = SimpleNamespace(estimate_flops=lambda *args, **options: (1, 1))
    profiler = verl("utils.profiler").DistProfiler(rank=0, config=None)
    vars(worker).update(engine=engine, engine_config=engine.engine_config, model_config=engine.model_config)
    vars(worker).update(loss_fn=loss, device_name="cpu", flops_counter=counter, profiler=profiler)
    return worker


def new_trainer(name, workers, overrides):
    """With verl's default configuration."""
    from hydra import compose, initialize_config_dir

    module = verl("trainer.ppo.v1.trainer_sync" if name == "default" else "trainer.ppo.ray_trainer")
    kind = module.PPOTrainerSync if name == "default" else module.RayPPOTrainer
    trainer = kind.__new__(kind)
    with initialize_config_dir(str(Path(verl("trainer").__file__).with_name("config")), version_base=None):
        settings = {"rollout.calculate_log_probs": False} | overrides
        trainer.config = compose("ppo_trainer", [f"actor_rollout_ref.{k}={v}" for k, v in settings.items()])
    vars(trainer).update(actor_rollout_wg=workers, ref_policy_wg=workers, ref_in_actor=False, use_critic=False)
    vars(trainer).update(global_steps=1, tokenizer=SimpleNamespace(eos_token_id=0))
    return trainer


def rollouts(engine):
    """In the order in which they end. The prompts differ only in their pixels."""
    draw, rows = random.Random(0), []
    for group in range(PROMPTS):
        image = Image.new("RGB", (16, 16), (30 * group, 9, 200))
        answers = ["".join(draw.choices("abcdefgh", k=draw.randint(2, 12))) for _ in range(ANSWERS)]
        batch = actor.rollout(engine, image, "What is in this picture?", answers)
        for index, answer in enumerate(answers):
            row = {name: batch[name][index] for name in ROW_BY_ROW}
            row |= {name: row[name][: len(answer)] for name in ("responses", "response_mask")}
            row |= {"loss_mask": row["response_mask"], "advantages": draw.gauss(0, 1) * row["response_mask"].float()}
            row |= {"uid": f"prompt{group}", "multi_modal_inputs": tables().get(batch, "multi_modal_inputs")[index]}
            rows.append(row | {"number": torch.tensor([len(rows)])})
    draw.shuffle(rows)
    return rows


def keyed(rows, queue):
    from transfer_queue import KVBatchMeta

    queue.rows = {f"{row['uid']}_{index}_0": dict(row) for index, row in enumerate(rows)}
    tags = [{"prompt_len": len(row["prompts"]), "seq_len": len(row["input_ids"])} for row in rows]
    queue.batch = KVBatchMeta(list(queue.rows), tags, "train", extra_info={"temperature": 1.0})
    return queue.batch


def padded(rows):
    def column(name):
        tensors = [row[name].movedim(-1, 0) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).movedim(1, -1)

    tensors = {name: column(name) for name in (*ROW_BY_ROW, "advantages", "number")}
    tensors["attention_mask"] = torch.cat([torch.ones_like(tensors["prompts"]), tensors["response_mask"]], 1)
    others = {name: np.array([row[name] for row in rows], dtype=object) for name in ("uid", "multi_modal_inputs")}
    meta = {"temperature": 1.0, "global_token_num": tensors["attention_mask"].sum(1).tolist()}
    return verl("protocol").DataProto.from_dict(tensors, others, meta)


def training_step(trainer, rows, queue):
    """From the balancing to the update. Returns the responses' log-probs, in the order of `rows`, and the metrics."""
    metrics, names = {}, ("old_log_probs", "ref_log_prob")
    if type(trainer).__name__ == "PPOTrainerSync":
        with mock.patch.object(verl("trainer.ppo.v1.trainer_base"), "tq", queue):
            batch = trainer._balance_batch(keyed(rows, queue), metrics)
            for method in (trainer._compute_old_log_prob, trainer._compute_ref_log_prob, trainer._update_actor):
                batch = method(batch, metrics)
        scored = list(queue.rows.values())
        return torch.cat([row[name] for row in scored for name in names]), metrics
    batch = padded(rows)
    trainer._balance_batch(batch, metrics)
    batch = batch.union(trainer._compute_old_log_prob(batch)[0]).union(trainer._compute_ref_log_prob(batch))
    metrics |= trainer._update_actor(batch).meta_info["metrics"]
    scored = batch.batch[batch.batch["number"][:, 0].argsort()]
    return torch.cat([scored[name][scored["response_mask"].bool()] for name in names]), metrics


@contextlib.contextmanager
def patched(options):
    accel.unpatch_all()
    try:
        if options:
            accel.patch_all(**dict.fromkeys(options.split(), True))
        with mock.patch.multiple(torch.cpu, create=True, max_memory_allocated=int, max_memory_reserved=int):
            yield
    finally:
        accel.unpatch_all()


def weights(engine):
    return torch.cat([p.detach().full_tensor().flatten() for p in engine.module.parameters()])


def train(checkpoint, patch, kind="default", budget=None, loss=(), overrides=(), meddle=None, engine=()):
    """Two training steps, of two optimiser steps each. `passes` has the micro-batches of each, on this rank."""
    sizes = {"use_dynamic_bsz": bool(budget), "max_token_len_per_gpu": budget, "infer_max_token_len_per_gpu": budget}
    sizes |= {"micro_batch_size_per_gpu": ANSWERS, "infer_micro_batch_size_per_gpu": ANSWERS}
    engine = actor.new_engine(checkpoint, {}, sizes | dict(engine))
    # Adam would hide a gradient of the wrong scale.
    engine.optimizer = torch.optim.SGD(engine.module.parameters(), lr=0.05)
    engine.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(engine.optimizer, 1.0)
    queue, rows, start, passes = Queue(), rollouts(engine), weights(engine), []
    worker = new_worker(engine, actor.ppo_loss(entropy_coeff=0.1, use_kl_loss=True, **dict(loss)))
    settings = {"actor.ppo_mini_batch_size": PROMPTS // 2, "rollout.n": ANSWERS, "actor.entropy_coeff": 0.1}
    trainer = new_trainer(kind, Workers(worker, queue), settings | dict(overrides))
    whole, step = engine.forward_backward_batch, engine.forward_step

    def forward_step(batch, **options):
        passes[-1].append([int(number) for number in batch["number"].unbind()])
        return step(batch, **options)

    engine.forward_backward_batch = lambda *args, **options: passes.append([]) or whole(*args, **options)
    engine.forward_step = forward_step
    if meddle:
        meddle(worker)
    with patched(patch), flash_attn.as_the_implementation(engine.module):
        logprobs, metrics = zip(*(training_step(trainer, rows, queue) for _ in range(2)), strict=True)
        found = {"status": accel.status(), "fallbacks": fallbacks("compact"), "random state": torch.get_rng_state()}
    lengths = {int(row["number"]): len(row["input_ids"]) for row in rows}
    found |= {"update": weights(engine) - start, "logprobs": torch.cat(logprobs), "metrics": set(metrics[-1])}
    return found | {"passes": passes, "lengths": lengths, "prompt": len(rows[0]["prompts"])}


def with_own_loss(worker):
    stock = worker.loss_fn
    worker.loss_fn = lambda **options: (stock(**options)[0].tanh(), {})


def with_hook_on_one_rank(worker):
    if distributed.get_rank() == 1:
        worker.engine.module.model.language_model.layers[0].mlp.register_forward_hook(lambda *_: None)


def with_other_mini_batches(worker):
    """As if a release took every other row."""
    stock = worker.train_mini_batch

    def train_mini_batch(data):
        tables().maybe_fix_3d_position_ids(data)
        return stock(tables().index_select_tensor_dict(data, [*range(0, len(data), 2), *range(1, len(data), 2)]))

    worker.train_mini_batch = train_mini_batch


def refusals_of_losses(cases, is_listed):
    """Unless `is_listed`, the probe alone decides."""
    from accel.patches.trainers.groups import verl_loss

    batch, found = tables().get_tensordict({}, {"global_batch_size": 4}), []
    for mode, total, factor in cases:
        policy = verl("workers.config").PolicyLossConfig(loss_mode=mode, **({"dro_beta": 0.1} if mode == "dro" else {}))
        options = {"loss_agg_mode": total, "loss_scale_factor": factor, "entropy_coeff": 0.1, "use_kl_loss": True}
        lists = {"_BY_ROW": (mode,), "_SUMS": (total,)}
        with contextlib.nullcontext() if is_listed else mock.patch.multiple(verl_loss, **lists):
            loss = actor.ppo_loss(policy_loss=policy, **options)
            refusal = verl_loss.why_not_any_order(verl_loss.new_probe(), loss, batch)
        found.append(refusal and refusal[:2])
    return found


def tokens_saved(checkpoint, patch, ranks=8, prompts=512, answers=5, prompt=1000, answer=400, budget=24576):
    """Counted from the micro-batches of the default trainer's second step. This process plays each rank in turn.

    The model does not run. In its place, the tokens that repeat a prompt are added to accel's total.
    """
    from transfer_queue import KVBatchMeta

    engine, draw, saved = actor.new_engine(checkpoint, {}, {}), random.Random(0), {}
    lengths = {
        f"{g}_{a}_0": prompt + int(draw.lognormvariate(-0.125, 0.5) * answer)
        for g in range(prompts)
        for a in range(answers)
    }
    keys = draw.sample(list(lengths), len(lengths))

    def forward_step(batch, loss_function, forward_only):
        totals = saved.setdefault("log-probs" if forward_only else "update", np.zeros(3))
        shared = prompt * (len(batch) - len(batch["prompts"].values()[::prompt].unique()))
        totals += shared, len(batch["input_ids"].values()), 1
        record.counters["compact"]["shared_tokens"] += shared
        record.runs.add(("fused_loss", actor.engines().__name__))
        return torch.zeros((), requires_grad=True), {}

    def call(batch):
        size, metrics = batch.extra_info.get("mini_batch_size", len(batch)) // ranks, {"mfu": [0.0]}
        by_rank = [[part.keys[i : i + size] for i in range(0, len(part), size)] for part in batch.chunk(ranks)]
        for step in zip(*by_rank, strict=True):
            settings = {
                "max_token_len_per_gpu": budget,
                "global_token_num": [lengths[k] for part in step for k in part],
            }
            for part in step:
                ids = [torch.full((lengths[key],), int(key.partition("_")[0])) for key in part]
                columns = {"input_ids": jagged(ids), "prompts": jagged(each[:prompt] for each in ids)}
                data = tables().get_tensordict(columns | {"loss_mask": torch.ones(size)}, settings | batch.extra_info)
                loss = actor.ppo_loss() if "epochs" in batch.extra_info else None
                engine.module.train(bool(loss))
                metrics |= engine.forward_backward_batch(data, loss, forward_only=not loss)["metrics"]
        return tables().get_tensordict({}, {"metrics": metrics}) if loss else batch

    engine.forward_step = forward_step
    workers = SimpleNamespace(_dispatch_info={"actor": list(range(ranks))}, update_actor=call, compute_log_prob=call)
    trainer = new_trainer("default", workers, {"actor.ppo_mini_batch_size": 128, "rollout.n": answers})
    trainer.ref_in_actor = True
    module = verl("trainer.ppo.v1.trainer_base")
    with patched(patch), mock.patch.multiple(module, tq=mock.MagicMock(), response_from_nested=mock.DEFAULT):
        for _ in range(2):
            saved.clear()
            batch = KVBatchMeta(keys, [{"prompt_len": prompt, "seq_len": lengths[key]} for key in keys], "train")
            trainer._update_actor(trainer._compute_ref_log_prob(trainer._balance_batch(batch, {}), {}), {})
        advice = accel.status().advice
    return {name: (shared / tokens, int(count)) for name, (shared, tokens, count) in saved.items()} | {"advice": advice}
