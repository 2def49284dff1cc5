"""Compiles plain PyTorch with the atb back end, and shows what it took and what it left."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))
        self.gate, self.up, self.down = nn.Linear(width, 256), nn.Linear(width, 256), nn.Linear(256, width)

    def forward(self, x):
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gamma
        x = x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))
        return x.cumsum(0)


block = torch.compile(Block(64), backend="atb", dynamic=True, options={"explain": True})
with torch.no_grad():
    for tokens in (5, 100):
        print(block(torch.randn(tokens, 64)).shape)
