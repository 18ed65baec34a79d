"""Where the check of a random op draws. Putting the default generator back would repeat other threads' numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from accel._context import current


@dataclass
class Draws:
    """Entered while a reference or a kernel draws for a check."""

    device: torch.device
    state: Tensor
    """Of the default generator, when the check began."""
    generator: torch.Generator | None = None
    """A copy of that, once the code under check has asked for one."""


def generator_of_check() -> torch.Generator | None:
    """Returns the generator that a random kernel must draw from.

    During a first-use check, it is a copy of the default generator, so that the check leaves the program's random state
    alone. At other times it is None, which stands for the default generator.
    """
    if (draws := current(Draws)) is None:
        return None
    if draws.generator is None:
        draws.generator = torch.Generator(draws.device).set_state(draws.state)
    return draws.generator
