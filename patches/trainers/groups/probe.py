"""Tries a trainer's loss on four made-up rows, cut into micro-batches in two ways.

A hash of the loss would not outlive a release, and a pattern would not notice a new statistic of the micro-batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accel._internal import Draws, Results
from accel.patches.trainers.groups.dealing import Part

LENGTHS = (2, 3, 7, 5)  # of the answers
_STOCK = [[0, 1], [2, 3]]
HOST = torch.device("cpu")


@dataclass(frozen=True)
class Answers:
    """Each is [rows, length], but for the advantages."""

    logprobs: Tensor
    entropy: Tensor
    old: Tensor
    reference: Tensor
    mask: Tensor
    advantages: Tensor

    def of(self, part: Part) -> "Answers":
        """As wide as the longest of them."""
        width = max(LENGTHS[number] for number in part)
        return Answers(*(each[part, :width] if each.dim() == 2 else each[part] for each in vars(self).values()))


def cut_both_ways(draws: Draws, loss_of: Callable[[Answers], Tensor], parts: list[Part]) -> tuple[Results, Results]:
    """The loss of a step with `parts` as its micro-batches, and with others. A `Probe` compares the gradients too."""
    shape = len(LENGTHS), max(LENGTHS)
    logprobs, entropy = -draws.floats(*shape).exp(), draws.floats(*shape).exp()
    old, reference = logprobs.detach() + 0.05 * draws.constants(2, *shape)
    mask = (torch.arange(shape[1], device=HOST) < torch.tensor(LENGTHS, device=HOST)[:, None]).long()
    answers = Answers(logprobs, entropy, old, reference, mask, old.new_tensor([1.0, -0.5, 0.3, -1.2]))
    ours, theirs = ({"the loss": sum(loss_of(answers.of(part)) for part in cut)} for cut in (parts, _STOCK))
    return ours, theirs
