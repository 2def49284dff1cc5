"""ATB's int8 modes and its sampler, against the same formulas in torch: `python benchmarks/int8_and_sampling.py`."""

import statistics
import timeit

import torch

import atb_py as atb


def linear(rows, depth, columns):
    x, weight = (torch.randint(-128, 128, (n, depth), dtype=torch.int8) for n in (rows, columns))
    scale, wide = torch.rand(columns) / 1e4, weight.float()
    peers = [
        lambda: (torch._int_mm(x, weight.T) * scale).bfloat16(),
        lambda: (x.float() @ wide.T * scale).bfloat16(),  # from a weight that was widened beforehand
    ]
    return atb.LinearParam(has_bias=False, out_data_type=atb.ACL_BF16), [x, weight, scale], peers


def norm(rows, width):
    x, gamma, beta = (torch.randn(shape).half() for shape in ((rows, width), width, width))

    def peer():
        y = torch.nn.functional.rms_norm(x.float(), [width], gamma.float(), 1e-5).add_(beta)
        return y.mul_(127 / y.abs().amax(1, keepdim=True)).round_().to(torch.int8)

    fields = {"quant_type": atb.QUANT_INT8, "dynamic_quant_type": atb.DYNAMIC_QUANT_SYMMETRIC}
    return atb.RmsNormParam("rms_norm_norm", fields), [x, gamma, beta], [peer]


def sampling(rows, width):
    probs, noise = torch.randn(rows, width).mul(3).softmax(1), torch.empty(rows, width).exponential_()
    k, p = torch.full((rows, 1), 49, dtype=torch.int32), torch.full((rows, 1), 0.9)

    def peer():
        best, tokens = probs.topk(50)
        return tokens.gather(1, (best * (best.cumsum(1) <= p) / noise[:, :50]).argmax(1, keepdim=True)).int()

    return atb.TopkToppSamplingParam("batch_topk_exponential_sampling"), [probs, k, p, noise], [peer]


def compare(make, *sizes):
    param, inputs, peers = make(*sizes)
    operation = atb.Operation(param)
    calls = [lambda: operation.forward(inputs)[0], *peers]
    ours, *theirs = (call() for call in calls)
    for result in theirs:
        torch.testing.assert_close(ours, result, **({"atol": 1, "rtol": 0} if ours.dtype == torch.int8 else {}))
    rounds = [[timeit.timeit(call, number=3) / 3 for call in calls] for _ in range(7)]
    own, *others = zip(*rounds, strict=True)
    ratios = [peer / time for time, peer in zip(own, min(others, key=statistics.median), strict=True)]
    spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"
    print(f"{make.__name__:9}{list(sizes)!s:20}{statistics.median(own) * 1e3:8.3f} ms  {spread}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(linear, 1, 4096, 4096)
    compare(linear, 128, 1536, 576)
    compare(norm, 512, 4096)
    compare(sampling, 1, 49152)
    compare(sampling, 16, 49152)
