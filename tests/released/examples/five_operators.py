"""One fused graph of the five operators. Three of them are written as plain ops, and the planner finds them."""

import torch

import atb_py as atb

TEXT, IMAGE, HEADS, WIDTH = 8, 56, 4, 32
torch.manual_seed(0)
gamma = torch.rand(WIDTH) + 0.5
half_turn = torch.kron(torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), torch.eye(WIDTH // 2))


def block(image, text, angles, lengths, spectrum, phases):
    sin, cos = angles.sin(), angles.cos()  # Trig

    def joined(i):
        parts = [stream[i] if i == 2 else atb.rms_norm(stream[i], gamma) for stream in (image, text)]
        return torch.cat(parts, 1)

    q, k = atb.rope(joined(0), joined(1), cos, sin)
    q, k, v = (x.transpose(1, 2) for x in (q, k, joined(2)))  # NormRopeConcat
    attended = atb.attention(q, k, v)
    turned = attended * cos + (attended @ half_turn) * sin  # RopeMatrix
    tokens = turned.transpose(1, 2).reshape(-1, HEADS * WIDTH)
    return atb.pad(tokens, lengths), atb.colwise_mul(spectrum, phases)


inputs = (
    torch.randn(3, 1, IMAGE, HEADS, WIDTH),
    torch.randn(3, 1, TEXT, HEADS, WIDTH),
    torch.rand(IMAGE + TEXT, WIDTH) * 100,
    torch.tensor([IMAGE, TEXT]),
    torch.randn(2, 64, dtype=torch.complex64),
    torch.randn(2, dtype=torch.complex64),
)
fused = atb.graph(block)
print(fused.explain(*inputs))

kernels = {launch.kernel for launch in fused.setup(inputs).launches}
assert kernels >= {"trig", "norm_rope_concat", "rope_matrix", "pad", "colwise_mul"}
for result, step_by_step in zip(fused(*inputs), block(*inputs), strict=True):
    torch.testing.assert_close(result, step_by_step)
print("The fused graph agrees with the same function run step by step.")
