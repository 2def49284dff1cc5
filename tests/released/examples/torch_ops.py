"""Calls an operator through torch.ops, and exports a module of unit calls."""

import torch

import atb_py as atb

x, sin, cos = torch.tensor([0.0, 0.5, 1.0]), torch.empty(3), torch.empty(3)
tan = torch.ops.atb_py.trig(x, sin, cos)
print(sin, cos, tan)


class LastTokens(torch.nn.Module):
    def forward(self, hidden, lengths):
        return atb.rms_norm(atb.pad(hidden, lengths))


print(torch.export.export(LastTokens(), (torch.randn(5, 8), torch.tensor([2, 3]))).graph)
