"""The time to build and plan large graphs, of several shapes: `python benchmarks/planning.py [NODES ...]`."""

import gc
import statistics
import sys
import time

import torch

import atb_py as atb

ADD, TANH = atb.ElewiseParam("elewise_add"), atb.ElewiseParam("elewise_tanh")
NORM, LINEAR = atb.RmsNormParam("rms_norm_norm"), atb.LinearParam(has_bias=False)
GELU, TRANSPOSE = atb.ActivationParam(atb.ACTIVATION_GELU), atb.TransposeParam([1, 0])
ACCUMULATE, CUMSUM = atb.LinearParam(has_bias=False, en_accum=True), atb.CumsumParam([1])


def layers(node, x, weight, gamma, count):
    for _ in range(count // 5):
        x = node(ADD, x, node(LINEAR, node(GELU, node(LINEAR, node(NORM, x, gamma), weight)), weight))
    return x


def chain(node, x, _weight, _gamma, count):
    for _ in range(count):
        x = node(TANH, x)
    return x


def fan(node, x, weight, _gamma, count):
    """All of the branches are alive at once."""
    branches = [x]
    for _ in range(count // 2):
        branches.append(node(LINEAR, branches[-1], weight))
    for branch in branches[:0:-1]:
        x = node(ADD, x, branch)
    return x


def siblings(node, x, weight, _gamma, count):
    """Projections of one tensor, each by another weight."""
    total = x
    for _ in range(count // 3):
        weight = node(TANH, weight)
        total = node(ADD, total, node(LINEAR, x, weight))
    return total


def views(node, x, _weight, _gamma, count):
    """A chain of views, each of which is read."""
    total = x
    for _ in range(count // 2):
        x = node(TRANSPOSE, x)
        total = node(ADD, total, x)
    return total


def writes(node, x, weight, _gamma, count):
    total = node(TANH, x)
    for _ in range(count // 2):
        total = node(ACCUMULATE, node(TANH, total), weight, total)
    return total


def mixed(node, x, _weight, _gamma, count):
    """Kernels and torch calls in turn."""
    for _ in range(count // 2):
        x = node(TANH, node(CUMSUM, x))
    return x


SHAPES = (layers, chain, fan, siblings, views, writes, mixed)


def build_and_plan(shape, count):
    inputs = [torch.randn(64, 64), torch.randn(64, 64), torch.randn(64)]
    gc.collect()  # or a small graph would pay for freeing the large one before it
    start = time.perf_counter()
    builder = atb.Builder(shape.__name__)
    names = [builder.add_input(name) for name in ("x", "weight", "gamma")]
    builder.mark_output(shape(lambda param, *given: builder.add_node(given, param).get_output(0), *names, count))
    builder.build().setup(inputs)
    return time.perf_counter() - start


def main():
    counts = [int(argument) for argument in sys.argv[1:]] or [1000, 10_000]
    print("Seconds: the median of three runs, and their range")
    print("nodes   " + "".join(f"{count:>24,}" for count in counts))
    for shape in SHAPES:
        build_and_plan(shape, 10)
        runs = [[build_and_plan(shape, count) for count in counts] for _ in range(3)]
        cells = [f"{statistics.median(t):.2f} ({min(t):.2f}-{max(t):.2f})" for t in zip(*runs, strict=True)]
        print(f"{shape.__name__:8}" + "".join(f"{cell:>24}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
