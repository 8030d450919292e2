"""A transformer's feed-forward block in PyTorch. `torch_block.yaml` tunes it for any length.

Run as a script, it goes through `torch.compile` instead.
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)  # a real model would load its weights here
    return Block(256).eval(), (torch.randn(1, 64, 256),)


if __name__ == "__main__":
    block, (x,) = build()
    compiled = torch.compile(block, backend="fusetune", options={"time_budget": 20})
    with torch.no_grad():
        compiled(x)  # which tunes, unless results/ already holds this block
        print("The largest difference from PyTorch:", float((compiled(x) - block(x)).abs().max()))
