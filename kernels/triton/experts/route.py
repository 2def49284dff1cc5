"""Each token's best experts, and their scores as weights. A tile has a row for each group of a token's experts."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.functions import sigmoid
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.ranking import OUT, best_in_rows, first_best, keys_of, values_of
from atb_py.kernels.triton.common.tiles import at, blocks, read, real, size, span, write
from atb_py.tiling.experts.route import ExpertGroups, Normalizing, RouteTiling

T = offsets(RouteTiling, "logits bias weights experts scores by_logits normalizing groups scale")
_GROUPS, _NORMALIZING = offsets(ExpertGroups, "count kept counted outside"), offsets(Normalizing, "on added least")
_MOST_EXPERTS = 1024


@triton.jit
def _total(tile):
    return tl.sum(tl.sum(tile, 1), 0)


@triton.jit
def _scores(logits, inside, SCORES: tl.constexpr):
    if SCORES == "SOFTMAX":
        peak = tl.max(tl.max(tl.where(inside, logits, float("-inf")), 1), 0)
        powers = tl.where(inside, tl.exp(logits - peak), 0.0)
        logits = powers / _total(powers)
    if SCORES == "SIGMOID":
        logits = sigmoid(logits)
    return logits


@triton.jit
def _within_best_groups(keys, ids, groups, in_groups, t):
    """The keys of the experts in the other groups become that of `outside`."""
    left, merits = keys, tl.zeros(groups.shape, tl.float32)
    for _ in range(tl.load(t + T.groups + _GROUPS.counted)):
        best, place = best_in_rows(left, ids)
        left, merits = tl.where((ids == place) & (left == best), OUT, left), merits + values_of(best)
    losers = tl.where(in_groups, keys_of(merits), OUT)
    for _ in range(tl.load(t + T.groups + _GROUPS.kept)):
        losers = tl.where(groups == first_best(losers, groups), OUT, losers)
    outside = keys_of(tl.zeros(groups.shape, tl.float32) + real(t, T.groups + _GROUPS.outside))
    return tl.where((losers > OUT) & (keys > OUT), outside, keys)


@triton.jit
def route(
    logits, bias, weights, experts, t, GROUPS: tl.constexpr, COLUMNS: tl.constexpr, CHOICES: tl.constexpr,
    SCORES: tl.constexpr, BY_LOGITS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    count = tl.load(t + T.groups + _GROUPS.count).to(tl.int32) if GROUPS > 1 else 1
    width, k = size(t, T.logits, 1).to(tl.int32) // count // ALIGN * ALIGN, size(t, T.experts, 1)
    for token in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        groups, columns = tl.arange(0, GROUPS)[:, None], tl.arange(0, COLUMNS)[None, :]
        in_groups = groups < count
        places, inside = groups * width + columns, in_groups & (columns < width)
        given = read(at(logits, t, T.logits, ALIGN, token) + places, inside)
        scores = _scores(given, inside, SCORES)

        choice = given if BY_LOGITS else scores
        if bias is not None:
            choice += read(bias + places, inside)
        keys, ids = tl.where(inside, keys_of(choice), OUT), tl.where(inside, places, -1)
        if GROUPS > 1:
            keys = _within_best_groups(keys, ids, groups, in_groups, t)

        slots, in_slots = span(0, k, CHOICES)
        chosen, shares = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
        for i in range(k.to(tl.int32)):
            best, here = first_best(keys, ids), tl.arange(0, CHOICES) == i
            chosen = tl.where(here, best, chosen)
            shares = tl.where(here, _total(tl.where(ids == best, scores, 0.0)), shares)
            keys = tl.where(ids == best, OUT, keys)

        total = tl.sum(shares, 0) + real(t, T.normalizing + _NORMALIZING.added)
        least = real(t, T.normalizing + _NORMALIZING.least)
        total = tl.where(tl.load(t + T.normalizing + _NORMALIZING.on) > 0, tl.where(total < least, least, total), 1.0)
        write(at(weights, t, T.weights, 1, token) + slots, shares / total * real(t, T.scale), in_slots)
        write(at(experts, t, T.experts, 1, token) + slots, chosen, in_slots)


KERNEL = Kernel(T, route, lambda t: t.logits.shape[1] <= _MOST_EXPERTS)
