"""The model that the example plugin patches. It knows nothing of accel."""

from torch import nn


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))
        self.activation = nn.GELU()

    def forward(self, x):
        hidden = self.activation(self.gate(x)) * self.up(x)
        return self.down(hidden)
