"""What the loss of the forward in progress will read. Whoever holds the labels enters them in the call's context."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Labels:
    values: Tensor
    are_shifted: bool = True
    """Whether each one stands at the position that predicts it."""
    ignore_index: int = -100
    are_aligned: bool = True
    """Whether they belong to the last positions of each row. Otherwise they could belong to any."""

    def scored(self) -> Tensor:
        """True at each position whose output is read."""
        is_label = self.values != self.ignore_index
        return is_label if self.are_shifted else pad(is_label[..., 1:], (0, 1))
