"""Second stage: the rewrites of a graph before it is lowered, in order. Each has its own file."""

from dataclasses import dataclass
from functools import cache

from atb_py import extensions
from atb_py.graphs.ir.graph import Graph
from atb_py.graphs.ir.sizes import Symbols
from atb_py.graphs.passes import (
    attention_scale,
    elementwise_chain,
    expert_epilogue,
    fast_attention,
    idle_mask,
    narrow_vectors,
    norm_rope_concat,
    pack_weights,
    pad_first,
    plain_attention,
    plain_rms_norm,
    plain_rope,
    plain_routing,
    plain_swiglu,
    projection_epilogue,
    repeated_table,
    residual_norm,
    rope_and_cache,
    rope_matrix,
    rope_pairs,
    sibling_projections,
    trig,
)
from atb_py.graphs.passes.cleanup import fold_constants, remove_dead, remove_idle, remove_repeated
from atb_py.graphs.passes.narrow_activations import narrow_activations
from atb_py.graphs.passes.narrow_weights import narrow_weights
from atb_py.graphs.passes.rewriting import Report, Rule, Target, apply_rule
from atb_py.graphs.passes.skip_padding import skip_padding
from atb_py.graphs.tracing.tracer import MAX_NODES
from atb_py.kernels.packing import Wishes
from atb_py.ops.linear.packed_linear import Embedding


@dataclass(frozen=True)
class Options:
    fuse: bool = True
    reuse_memory: bool = True
    weights: Wishes = Wishes()  # noqa: RUF009 (it is a tuple)
    max_nodes: int = MAX_NODES
    strict: bool = False  # refuses whatever would run in torch
    every_row: bool = False  # computes even the padding that reaches no result


# Large patterns go before the small ones that would take their parts. These find ops that are spelled out.
_SPELLINGS = (
    idle_mask.idle_mask,
    projection_epilogue.regroup,
    plain_attention.plain_attention,
    attention_scale.attention_scale,
    plain_rms_norm.formula,
    plain_rms_norm.weight,
    plain_rope.plain_rope,
    plain_rope.halves,
    repeated_table.repeated_table,
)
_FUSIONS = (
    rope_pairs.rope_pairs,
    rope_matrix.rope_matrix,
    norm_rope_concat.norm_rope_concat,
    trig.trig,
    plain_routing.plain_routing,
    expert_epilogue.bias,
    expert_epilogue.weighted_sum,
    projection_epilogue.bias,
    projection_epilogue.gate_and_up,
    projection_epilogue.halves,
    plain_swiglu.plain_swiglu,
    projection_epilogue.swiglu,
    sibling_projections.sibling_projections,
    projection_epilogue.activation,
    projection_epilogue.residual,
    residual_norm.residual_norm,
    residual_norm.norm_residual,
    rope_and_cache.rope_and_cache,
    plain_rms_norm.casts,  # after the fusions that would drop a norm's rounding, which here is an explicit cast
    elementwise_chain.elementwise_chain,
    pad_first.pad_first,
)


@cache
def _extension_rules() -> list[Rule]:
    """They go first, to see the graph as it was written."""
    members = (member for extension in extensions.installed() for member in extension.members("fusion"))
    return [member for member in members if isinstance(member, Rule)]


def optimize(graph: Graph, target: Target, symbols: Symbols, options: Options) -> Report:
    report = Report(len(graph.dag))

    def apply(*rules: Rule) -> None:
        for rule in rules:
            apply_rule(graph, rule, target, symbols, report)
        fold_constants(graph)
        remove_dead(graph)

    remove_idle(graph)
    apply(*[narrow_weights] * target.backend.own_products)
    if target.backend.has_kernel(Embedding.kernel.kernel):
        apply_rule(graph, pack_weights.embedding(target.backend, options.weights), target, symbols, report)
    if options.fuse:
        remove_repeated(graph)
        found = len(report.fused)
        apply(*_extension_rules(), *_SPELLINGS)
        if len(report.fused) > found:
            remove_repeated(graph)
    rules = list(_FUSIONS if options.fuse else ())
    if target.backend.own_products:
        rules += [fast_attention.fast_attention] * options.weights.fast
    else:
        # After a library's product, the residual would cost a launch of its own, which the next norm spares.
        # An activation would too, which an element-wise chain may share.
        apart = (projection_epilogue.residual, projection_epilogue.activation)
        rules = [rule for rule in rules if rule not in apart] + list(narrow_vectors.RULES)
    apply(*rules, *pack_weights.projections(target.backend, options.weights))
    if options.fuse and target.backend.own_products and not options.every_row:
        skip_padding(graph, report)
        narrow_activations(graph, report)
    return report
