"""One user's program: a model, a batch and a job, with the places at which a habit can act."""

import contextlib
import random

import family_models
import torch

import accel
from accel._models._building import transformers_release
from accel._models._families import BY_TYPE
from generation import SPECIAL, TOKENS, ending_after
from shared_batches import GROUP, batch_of, labels_of, packed_batch, positions_of, real_in

TRAINING = ("train", "log-probs")
GENERATING = ("greedy", "sample", "rollout")
ANSWERS = [4, TOKENS, 8]  # their lengths in a rollout
JOBS = (*TRAINING, "score", *GENERATING)


def gradients_of(model):
    """But for the idle audio encoder's, which `mixed_batches` turns from None into zeros."""
    named = [(name, p.grad) for name, p in model.named_parameters() if "audio_tower" not in name]
    return {name: grad.flatten().float() for name, grad in named if grad is not None}


class Scene:
    """All that is drawn comes from `seed`, so stock and accel play the same one."""

    def __init__(self, model_type, job, device, seed):
        self.family, self.job, self.device, self.random = BY_TYPE[model_type], job, device, random.Random(seed)
        self.model = self.base = family_models.build(model_type).to(device).train(job in TRAINING)
        """The model that is called, and the one of transformers' within it."""
        self.text = self.base.get_decoder()
        self.fill_the_batch(with_images=self.family.vision)
        self.arguments = {}
        """More keywords for the forward, or for `generate`."""
        self.before_backward = []
        """Each takes the output, and may return a term of the loss."""
        self.between_tokens = []
        self.cache = None
        """That of the latest step."""
        self.seen = []
        """What the habit has observed, which must equal stock's too."""
        self.calls = [self.call]
        self.cleanup = contextlib.ExitStack()

    def fill_the_batch(self, with_images):
        rows = GROUP if with_images else [[9 if item == "cat" else item for item in row] for row in GROUP]
        layouts = ["left"] if self.job in GENERATING else ["left", "right"]
        # Stock mixes packed samples in a delta net.
        can_pack = self.job not in GENERATING and not (self.family.recurrent or self.family.audio)
        layout = self.random.choice(layouts + ["packed"] * can_pack)
        if layout == "packed":
            self.batch = packed_batch(self.base, rows, self.device) | {"use_cache": False}
            return
        batch = batch_of(rows, [1, 2, 0] if layout == "left" else None, self.device)
        if not self.family.vision and self.job not in GENERATING:  # or the padding would count, and nothing be shared
            batch["position_ids"] = positions_of(self.base, batch).clamp(min=0)
        if not with_images or self.family.audio:
            batch.pop("mm_token_type_ids", None)
        self.batch = batch

    def leave_entries(self):
        """For `reuse`: an earlier call of the same kind, before the habit changes anything."""
        if self.family.vision and self.job in TRAINING:
            next(each.visual for each in self.base.modules() if hasattr(each, "visual")).requires_grad_(False)
        self.call()
        self.model.zero_grad()

    def pick(self, *kinds, within=None):
        """A module that runs, from the text model's layers or else from `within`."""
        modules = (within or self.text.layers).modules()
        return self.random.choice([each for each in modules if isinstance(each, kinds)])

    def pick_any(self):
        """From the text model's layers or the vision encoder's blocks."""
        towers = [each.blocks for each in self.base.modules() if hasattr(each, "blocks")]
        modules = self.random.choice([self.text.layers, *towers]).modules()
        return self.random.choice([each for each in modules if type(each).forward is not torch.nn.Module.forward])

    def play(self):
        with self.cleanup:
            return [call() for call in self.calls], self.seen

    def call(self, model=None):
        model = model or self.model
        torch.manual_seed(1)
        if self.job in GENERATING:
            return self._generate(model)
        if self.job == "score":
            with torch.no_grad():
                return model(**self.batch, **self.arguments).logits[:, -self.length :][self.real]
        return self._train(model)

    @property
    def real(self):
        return real_in(self.batch)

    @property
    def length(self):
        return self.real.shape[1]

    def _train(self, model):
        model.zero_grad()
        inputs = {"labels": labels_of(self.batch), "use_cache": False, **self.batch, **self.arguments}
        if self.job == "train":
            output = model(**inputs)
            loss = output.loss
        else:
            output = accel.token_logprobs(model, entropy=True, **inputs)
            loss = (output.entropy / 7 - output.logprobs).mean()
        terms = [action(output) for action in self.before_backward]
        loss = sum((term for term in terms if torch.is_tensor(term)), loss)
        loss.backward()
        gradients = gradients_of(model)
        floor = 1e-2 * torch.cat(list(gradients.values())).norm()[None]  # since some are nothing but rounding
        return loss.detach(), list(gradients), [torch.cat([grad, floor]) for grad in gradients.values()]

    def _generate(self, model):
        def between_tokens(ids, scores):
            self.token += 1
            for action in self.between_tokens:
                action()
            return scores

        self.token = 0
        usual = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": SPECIAL}
        usual |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "logits_processor": [between_tokens]}
        if self.job != "rollout":
            output = model.generate(**self.batch, **usual | {"do_sample": self.job == "sample"} | self.arguments)
            return output.sequences, torch.stack(output.logits)
        usual |= ending_after(self.batch, ANSWERS) | {"do_sample": True}
        output = model.generate(**self.batch, **usual | self.arguments)
        logits = torch.stack(output.logits)
        return output.sequences, [logits[:length, row] for row, length in enumerate(ANSWERS)]

    def own_cache(self):
        """A new one for each call, which is at hand as `cache`."""
        from transformers import DynamicCache

        def call_with_a_cache():
            self.cache = DynamicCache(config=self.text.config)
            self.arguments["cache" if transformers_release() >= (5, 24) else "past_key_values"] = self.cache
            return self.call()

        self.calls = [call_with_a_cache]

    def at_some_token(self, action):
        """Before the capture, before its check, or while replaying. Code that mixes rows would read a finished one."""
        number = self.random.choice([2, 3, min(ANSWERS) if self.job == "rollout" else 7])
        self.between_tokens.append(lambda: action() if self.token == number else None)
