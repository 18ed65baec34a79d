"""What users do to a model, around its calls and during them. Each habit sets up a `Scene`, and is played twice.

A new feature adds here whatever could break an assumption that it makes of its caller.
"""

import copy
import itertools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
from crossing.scene import ANSWERS, GENERATING, JOBS, TRAINING, gradients_of
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import tree_leaves, tree_map_only

from generation import cache_of, states_of
from rigs import flash_attn


@dataclass(frozen=True)
class Habit:
    set_up: object
    jobs: tuple
    without: str = ""
    """An option whose documented effect would show: `compact` draws other noise, and `fused_loss` gives no logits."""
    stops_all_fusion: bool = False
    tolerance: float = 1e-3


HABITS = {}


def habit(*jobs, **traits):
    def add(function):
        HABITS[function.__name__] = Habit(function, jobs or JOBS, **traits)
        return function

    return add


def floats_in(tree):
    return [t for t in tree_leaves(tree) if torch.is_tensor(t) and t.is_floating_point()]


def mixed(tree):
    """Every value then depends on every token, and on the shape."""
    return tree_map_only(torch.Tensor, lambda t: t + t.mean() + t.dim() / 50 if t.is_floating_point() else t, tree)


def mix_the_first(output):
    return (mixed(output[0]), *output[1:]) if isinstance(output, tuple) else mixed(output)


def replace(scene, owner, name, value):
    scene.cleanup.enter_context(mock.patch.object(owner, name, value))


@habit()
def nothing(scene):
    pass


# Hooks


@habit()
def forward_hook(scene):
    scene.pick_any().register_forward_hook(lambda module, args, output: mix_the_first(output))


@habit()
def forward_hook_that_keeps_its_tensors(scene):
    """They must not change afterwards, as those of a reused buffer would."""
    scene.pick_any().register_forward_hook(lambda module, args, out: scene.seen.append(floats_in(out)[0].detach()))


@habit()
def pre_hook(scene):
    scene.pick(nn.Linear).register_forward_pre_hook(lambda module, args: mixed(args))


@habit()
def pre_hook_that_reads_the_mask(scene):
    def look(module, args, kwargs):
        mask = kwargs.get("attention_mask")
        scene.seen.append(None if mask is None else mask.clone())

    scene.random.choice(scene.text.layers).register_forward_pre_hook(look, with_kwargs=True)


@habit(*TRAINING)
def backward_hook(scene):
    scene.pick(nn.Linear).register_full_backward_hook(lambda module, grad_input, grad_output: mixed(grad_input))


@habit(*TRAINING)
def hook_on_a_parameter(scene):
    scene.pick(nn.Linear).weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3) * 100)


@habit(stops_all_fusion=True)
def hook_on_all_modules(scene):
    def scale(module, args, output):
        return 1.1 * output if isinstance(module, nn.Linear) else None

    scene.cleanup.enter_context(nn.modules.module.register_module_forward_hook(scale))


@habit()
def hook_on_the_embedding(scene):
    scene.base.get_input_embeddings().register_forward_hook(lambda module, args, output: mixed(output))


@habit()
def hook_on_the_head(scene):
    scene.base.get_output_embeddings().register_forward_hook(lambda module, args, output: 3 * output.tanh())


# Wrappers and replacements


@habit()
def wrapped_forward(scene):
    module = scene.pick_any()
    module.forward = lambda *args, stock=module.forward, **kwargs: mix_the_first(stock(*args, **kwargs))


@habit()
def subclass(scene):
    module = scene.pick_any()

    class Mixing(type(module)):
        def forward(self, *args, **kwargs):
            return mix_the_first(super().forward(*args, **kwargs))

    module.__class__ = Mixing


@habit()
def replaced_method_of_a_class(scene):
    kind = type(scene.pick_any())
    replace(scene, kind, "forward", lambda *args, stock=kind.forward, **kwargs: mix_the_first(stock(*args, **kwargs)))


@habit()
def replaced_functional(scene):
    name = scene.random.choice(["linear", "silu", "layer_norm", "softmax", "scaled_dot_product_attention", "conv3d"])
    stock = getattr(nn.functional, name)
    replace(scene, nn.functional, name, lambda *args, **kwargs: 1.2 * stock(*args, **kwargs))


@habit(stops_all_fusion=True)
def function_mode(scene):
    class Scaling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 1.2 * result if function in (torch.rsqrt, nn.functional.linear) else result

    scene.cleanup.enter_context(Scaling())


@habit()
def parametrized_weight(scene):
    class Drifting(nn.Module):
        """So that each look at the weight shows."""

        looks = 0

        def forward(self, weight):
            self.looks += 1
            return weight * (1 + self.looks % 5 / 5)

    layer = scene.random.choice([scene.pick(nn.Linear), scene.base.get_output_embeddings()])
    parametrize.register_parametrization(layer, "weight", Drifting())


@habit()
def pruned_weight(scene):
    prune.l1_unstructured(scene.pick(nn.Linear), "weight", 0.5)


@habit()
def added_bias(scene):
    layer = scene.pick(nn.Linear)
    layer.bias = nn.Parameter(torch.linspace(-1, 1, layer.out_features, device=scene.device))


@habit()
def layer_in_a_sequential(scene):
    mixer = scene.random.choice([getattr(each, "self_attn", None) or each.linear_attn for each in scene.text.layers])
    name = scene.random.choice([name for name, child in mixer.named_children() if isinstance(child, nn.Linear)])
    setattr(mixer, name, nn.Sequential(getattr(mixer, name), nn.Tanh()))


@habit()
def eager_attention(scene):
    scene.base.set_attn_implementation("eager")


@habit(*TRAINING, "score")
def flash_attention(scene):
    scene.cleanup.enter_context(flash_attn.as_the_implementation(scene.base))


@habit(*TRAINING)
def checkpointing(scene):
    scene.base.gradient_checkpointing_enable({"use_reentrant": scene.random.random() < 0.5})


@habit(*TRAINING)
def offloaded_activations(scene):
    def pack(tensor):
        return tensor if tensor.untyped_storage().nbytes() < 64 else tensor.detach().clone()

    scene.cleanup.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))


@habit(*TRAINING)
def frozen_parts(scene):
    for parameter in list(scene.base.parameters())[:-1]:
        parameter.requires_grad_(scene.random.random() < 0.3)


@habit("score", *GENERATING)
def inference_mode(scene):
    scene.cleanup.enter_context(torch.inference_mode())


@habit()
def copied_model(scene):
    """After a call, so with whatever that has left on it."""
    scene.calls += [lambda: scene.call(copy.deepcopy(scene.model))]
    scene.calls += [lambda: scene.call(pickle.loads(pickle.dumps(scene.model)))]


# Edits in place


@habit()
def output_edited_in_place(scene):
    norms = tuple({type(each) for each in scene.text.layers.modules() if "Norm" in type(each).__name__})
    scene.pick(nn.Linear, *norms).register_forward_hook(lambda module, args, output: output.mul_(1.5))


@habit()
def input_edited_in_place(scene):
    scene.pick(nn.Linear).register_forward_pre_hook(lambda module, args: (args[0].mul_(1.5),))


@habit(*TRAINING, tolerance=0.1)
def residual_in_place_in_bf16(scene):
    """Stock's norm keeps a copy in fp32, so its input is free to change."""
    for module in scene.model.bfloat16().modules():
        if hasattr(module, "top_k"):  # or rounding would pick the experts
            module.top_k = scene.text.config.num_experts

    def add_in_place(module, args, output):
        return args[0].add_(output)

    if not hasattr(scene.text, "norm"):
        pytest.skip("this family has no last norm")
    scene.text.norm.register_forward_hook(add_in_place)


@habit("train")
def batch_refilled_before_the_backward(scene):
    """As a loader with buffers of its own does. Stock keeps no mask."""

    def refill(output):
        scene.batch.get("attention_mask", scene.batch.get("position_ids")).fill_(1)

    scene.before_backward.append(refill)


@habit("train", without="fused_loss")
def logits_edited_before_the_backward(scene):
    def edit(output):
        output.logits.detach().zero_()

    scene.before_backward.append(edit)


# Gradients of intermediates


def returned_tensors(scene, output):
    cached = floats_in(states_of(cache_of(output))) if cache_of(output) and not scene.family.recurrent else []
    images = output.get("image_outputs")
    features = [] if images is None else floats_in([images.pooler_output, images.last_hidden_state])
    tensors = [*output.hidden_states[:-1], *(output.get("router_logits") or ()), *cached, *features]
    return scene.random.sample(tensors, 2)


def ask_for_intermediates(scene):
    scene.arguments |= {"output_hidden_states": True, "use_cache": True}
    scene.arguments |= {"output_router_logits": True} if scene.family.moe else {}


@habit("train")
def retained_gradients(scene):
    def retain(output):
        for tensor in returned_tensors(scene, output):
            tensor.retain_grad()
            scene.cleanup.callback(lambda tensor=tensor: scene.seen.append(tensor.grad))

    ask_for_intermediates(scene)
    scene.before_backward.append(retain)


@habit("train")
def reversed_gradients(scene):
    ask_for_intermediates(scene)
    scene.before_backward.append(lambda output: [t.register_hook(torch.neg) for t in returned_tensors(scene, output)])


@habit("train")
def saliency(scene):
    def ask(output):
        scene.seen.append(torch.autograd.grad(output.loss, returned_tensors(scene, output), retain_graph=True))

    ask_for_intermediates(scene)
    scene.before_backward.append(ask)


@habit(*TRAINING)
def gradient_of_what_a_hook_saw(scene):
    def watch(module, args, output):
        floats_in(output)[0].register_hook(lambda grad: scene.seen.append(grad))

    scene.random.choice([scene.pick(nn.Linear), scene.base.get_input_embeddings()]).register_forward_hook(watch)


@habit("train")
def loss_on_what_a_hook_saw(scene):
    """And on nothing else, so that the later parameters get no gradient."""
    seen = []
    scene.pick(nn.Linear).register_forward_hook(lambda module, args, output: seen.append(output))

    def call():
        scene.model(**scene.batch | {"use_cache": False})
        seen[0].square().mean().backward()
        return list(gradients_of(scene.model))

    scene.calls = [call]


@habit("train")
def gradient_penalty(scene):
    def penalty(output):
        grads = torch.autograd.grad(output.loss, list(scene.text.layers[0].parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    scene.base.set_attn_implementation("eager")
    scene.before_backward.append(penalty)


@habit("train")
def two_backwards(scene):
    scene.before_backward.append(lambda output: output.loss.backward(retain_graph=True))


@habit("train")
def second_forward_before_the_backward(scene):
    other = {name: scene.batch[name][:2, -5:] for name in scene.batch.keys() & {"input_ids", "attention_mask"}}
    scene.before_backward.append(lambda _: scene.model(**other).logits[other["attention_mask"] == 1].square().mean())


@habit("train")
def loss_of_the_users_own(scene):
    """With the usual labels, of which the first is predicted from padding."""

    def call():
        labels = scene.batch["input_ids"].masked_fill(~scene.real, -100)
        logits = scene.model(**scene.batch).logits
        loss = nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return loss.detach(), torch.autograd.grad(loss, list(scene.text.layers[0].mlp.parameters()))

    if scene.device.startswith("npu"):
        pytest.skip("compact raises there")
    scene.base.get_input_embeddings().weight.data.add_(0.01)  # that of padding is zero
    scene.calls = [call]


# Threads and interruptions


@habit(*TRAINING, "score", "greedy")
def two_threads(scene):
    """A multimodal model keeps its latest positions, so each thread has its own."""

    def call():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(scene.call, [scene.model, copy.deepcopy(scene.model)]))

    scene.calls = [call]


@habit("train")
def backward_in_another_thread(scene):
    def differentiate(output):
        thread = threading.Thread(target=output.loss.backward, kwargs={"retain_graph": True})
        thread.start()
        thread.join()

    scene.before_backward.append(differentiate)


@habit("sample")
def filters_tied_scores(scene):
    """The tiny vocabularies have room for the top 2 alone. A processor makes ties, at which top-p then cuts."""

    def coarsen(ids, scores):
        return scores.argsort(stable=True).argsort().div(3, rounding_mode="floor").float()

    scene.arguments |= {"top_k": 2, "top_p": 0.5, "min_p": 0.1, "logits_processor": [coarsen]}


@habit(*GENERATING)
def streamer_that_crops_the_cache(scene):
    class Cropping:
        def put(self, ids):
            scene.seen.append(ids.clone())

        def end(self):
            for layer in scene.cache.layers:
                if getattr(layer, "keys", None) is not None:
                    layer.crop(-2)

    scene.own_cache()
    scene.arguments["streamer"] = Cropping()
    scene.calls.append(lambda: states_at_real_tokens(scene))


def states_at_real_tokens(scene):
    end = scene.length + min(ANSWERS) if scene.job == "rollout" else None
    return [layer.keys[:, :, 2:end] for layer in scene.cache.layers if getattr(layer, "keys", None) is not None]


@habit()
def interruption(scene):
    """Ctrl-C at the start of some module's forward, and then the call anew."""
    at, counter = scene.random.randrange(1, 12 * (8 if scene.job in GENERATING else 1)), itertools.count(1)

    def trace(frame, event, _):
        if frame.f_code.co_name == "forward" and next(counter) == at:
            raise KeyboardInterrupt

    def interrupted():
        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            with pytest.raises(KeyboardInterrupt):
                scene.call()
        finally:
            sys.settrace(outer)

    scene.calls.insert(0, interrupted)


# Changes during a call and between two


def update_a_weight(scene):
    scene.pick(nn.Linear).weight.data.mul_(3)


def replace_a_weight(scene):
    layer = scene.pick(nn.Linear)
    layer.weight = nn.Parameter(3 * layer.weight.detach())


def move_a_weight(scene):
    weight = scene.pick(nn.Linear).weight
    weight.data = 3 * weight.data


def change_a_setting(scene):
    for module in scene.text.modules():
        for name in {"variance_epsilon", "eps", "scaling"} & vars(module).keys():
            setattr(module, name, 0.5)


def rescale_the_positions(scene):
    scene.text.rotary_emb.inv_freq = scene.text.rotary_emb.inv_freq * 4


def replace_a_layer(scene):
    scene.text.layers[1] = copy.deepcopy(scene.text.layers[1])
    scene.pick(nn.Linear, within=scene.text.layers[1]).weight.data.mul_(3)


def between_calls(change, scene):
    scene.calls += [lambda: change(scene), scene.call]


def during_a_call(change, scene):
    scene.at_some_token(lambda: change(scene))


for each in [
    *[update_a_weight, replace_a_weight, move_a_weight, change_a_setting, rescale_the_positions, replace_a_layer],
    *[forward_hook, wrapped_forward, subclass, replaced_method_of_a_class, replaced_functional, added_bias],
]:
    HABITS[f"{each.__name__}_between_calls"] = Habit(partial(between_calls, each), JOBS)
    HABITS[f"{each.__name__}_during_a_call"] = Habit(partial(during_a_call, each), GENERATING)


def under_autocast(scene):
    """Autocast keeps the casts of trained weights, so only a write to a frozen one shows."""

    def call():
        with torch.autocast(torch.device(scene.device).type, torch.bfloat16):
            _, logits = scene.call()
        return logits

    scene.base.requires_grad_(False)
    scene.arguments |= {"logits_processor": None, "sequence_bias": [[[7], 100.0]]}  # so that no tie decides a token
    scene.calls = [call]


def scale_the_head(scene):
    scene.base.get_output_embeddings().weight.data.mul_(1.3)


@habit("greedy", tolerance=5e-2)
def autocast_with_a_write_between_calls(scene):
    under_autocast(scene)
    scene.calls += [partial(scale_the_head, scene), *scene.calls]


@habit("greedy", tolerance=5e-2)
def autocast_with_a_write_by_a_processor(scene):
    under_autocast(scene)
    del scene.arguments["logits_processor"]
    scene.at_some_token(partial(scale_the_head, scene))


@habit("greedy", tolerance=5e-2)
def autocast_with_a_write_by_a_hook(scene):
    under_autocast(scene)
    module = scene.random.choice([scene.base, scene.base.get_output_embeddings(), scene.text.norm])
    module.register_forward_pre_hook(lambda *_: scale_the_head(scene))


@habit(*TRAINING)
def optimizer_steps(scene):
    optimizer = torch.optim.SGD(scene.model.parameters(), 0.1)
    scene.calls += [optimizer.step, scene.call]


@habit(*GENERATING)
def cache_edited_during_a_call(scene):
    def edit():
        index = len(scene.cache.layers) - 1
        layer, way = scene.cache.layers[index], scene.random.randrange(4)
        if way == 0:
            layer = scene.cache.layers[index] = copy.deepcopy(layer)
        if way < 2:
            layer.values.mul_(3)
        elif way == 2:
            layer.values = 3 * layer.values
        else:
            layer.values.data = 3 * layer.values

    scene.own_cache()
    scene.at_some_token(edit)


@habit(*GENERATING)
def cache_kept_during_a_call(scene):
    scene.own_cache()
    scene.at_some_token(lambda: scene.seen.append(states_at_real_tokens(scene)))


@habit(*GENERATING)
def hidden_states_of_each_step(scene):
    scene.arguments["output_hidden_states"] = True


@habit()
def pixels_changed_in_place_between_calls(scene):
    def swap_two_patches():
        if (pixels := scene.batch.get("pixel_values")) is not None:
            pixels.data[[0, 1]] = pixels.data[[1, 0]]

    scene.calls = [scene.call, swap_two_patches, scene.call]
