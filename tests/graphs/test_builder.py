import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, ints, kernels, randn, refused

ADD, NORM = atb.ElewiseParam("elewise_add"), atb.RmsNormParam("rms_norm_norm")


def builder_of(*inputs):
    builder = atb.Builder("block")
    for name in inputs:
        builder.add_input(name)
    return builder


def add_and_norm(**options):
    builder = builder_of("x", "residual", "gamma")
    total = builder.add_node(["x", "residual"], ADD).get_output(0)
    builder.mark_output(builder.add_node([total, "gamma"], NORM).get_output(0))
    builder.mark_output(total)
    return builder.build(**options)


@pytest.mark.parametrize(("fuse", "launched"), [(True, ["norm"]), (False, ["elementwise", "norm"])])
def test_outputs_come_in_the_order_marked(fuse, launched):
    block, inputs = add_and_norm(fuse=fuse), [randn(3, 8), randn(3, 8), randn(8)]
    total = inputs[0].double() + inputs[1]
    assert (block.name, block.input_num, block.output_num) == ("block", 3, 2)
    assert_close(block.forward(inputs), [F.rms_norm(total, [8], inputs[2].double(), 1e-5), total])
    assert kernels(block, *inputs) == launched


def test_reshape_follows_the_shape_of_each_call():
    builder = builder_of("x").reshape("x", lambda shape: [shape[0], shape[1] // 2, 2], "pairs")
    builder.mark_output(builder.add_node(["pairs"], atb.SoftmaxParam([-1])).get_output(0))
    block = builder.build()
    for x in (randn(3, 4), randn(5, 4), randn(5, 6), randn(2, 8)):
        assert_close(block.forward([x]), x.double().unflatten(1, (-1, 2)).softmax(-1))


def test_built_and_traced_graphs_nest_and_fuse_across_their_borders():
    builder = builder_of("x", "residual", "gamma")
    halved = builder.add_node(["x"], atb.graph(lambda x: x / 2)).get_output(0)
    builder.mark_output(builder.add_node([halved, "residual", "gamma"], add_and_norm()).get_output(1))
    built, gamma, x = builder.build(), randn(8), randn(3, 8)
    outer = atb.graph(lambda x: built.forward([x.tanh(), x, gamma])[0] + 1)
    assert_close(outer(x), x.double().tanh() / 2 + x + 1)
    assert kernels(outer, x) == ["elementwise"]


def test_a_node_may_name_what_a_later_node_makes():
    builder = builder_of("x")
    builder.mark_output(builder.add_node(["flat", "flat"], ADD).get_output(0))
    builder.reshape("x", lambda _: [-1], "flat")
    assert builder.build().forward([torch.ones(2, 1)])[0].tolist() == [2, 2]


def test_a_built_graph_ignores_later_changes_to_its_builder():
    builder = builder_of("x")
    builder.mark_output(builder.add_node(["x", "x"], ADD).get_output(0))
    block = builder.build()
    builder.mark_output(builder.add_input("y"))
    assert [y.tolist() for y in block.forward([torch.ones(1)])] == [[2]]


def test_a_write_runs_in_its_place_though_nothing_names_its_result():
    builder = builder_of("k", "keys", "values", "slots")
    builder.mark_output(builder.add_node(["keys", "keys"], ADD).get_output(0))
    builder.add_node(["k", "k", "keys", "values", "slots"], atb.ReshapeAndCacheParam())
    builder.mark_output(builder.add_node(["keys", "keys"], ADD).get_output(0))
    before, after = builder.build().forward([torch.ones(1, 1, 1), *torch.zeros(2, 1, 2, 1, 1), ints([1])])
    assert (before.flatten().tolist(), after.flatten().tolist()) == ([0, 0], [0, 2])


def test_a_cycle_is_refused_by_its_nodes():
    builder = builder_of("x")
    total = builder.add_node(["x", "loop"], ADD).get_output(0)
    builder.reshape(total, list, "loop").mark_output(total)
    with refused("block: .*cycle: 'node0_ElewiseOperation' -> 'loop' -> 'node0_ElewiseOperation'"):
        builder.build()


def test_unknown_and_repeated_names_are_refused():
    builder = builder_of("x")
    with refused("'x' again"):
        builder.add_input("x")
    with refused("outputs: expected at least one"):
        builder.build()
    node = builder.add_node(["x", "typo"], ADD)
    with refused("an output below 1, got 1"):
        node.get_output(1)
    with refused("node 'node1_ElewiseOperation'.*expected 2 inputs"):
        builder.add_node(["x"], ADD)
    builder.mark_output(node.get_output(0))
    with refused("block: node 'node0_ElewiseOperation'.*unknown 'typo'"):
        builder.build()


def test_mismatched_shapes_are_refused_by_node():
    with refused(r"RmsNorm \(node 'node1_RmsNormOperation'\): gamma: expected shape \[8\], got float32\[7\]"):
        add_and_norm().forward([randn(3, 8), randn(3, 8), randn(7)])
