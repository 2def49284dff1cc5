"""Runs a small Flux transformer with NormRopeConcat in its attention. For a real one, pass `pipe.transformer`."""

import torch
from diffusers import FluxTransformer2DModel

import atb_py as atb

model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=2).eval()
inputs = {
    "hidden_states": torch.randn(1, 64, 64),
    "encoder_hidden_states": torch.randn(1, 16, 4096),
    "pooled_projections": torch.randn(1, 768),
    "timestep": torch.tensor([0.5]),
    "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(8), torch.arange(8)),
    "txt_ids": torch.zeros(16, 3),
}

with torch.no_grad():
    stock = model(**inputs).sample
    fused = atb.accelerate(model)(**inputs).sample
print(f"largest difference from the stock model: {(fused - stock).abs().max():.0e}")
