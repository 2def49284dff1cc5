"""torch_atb's interface, used as its programs use it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import atb_py as torch_atb
from atb_py.kernels.cpu import memory

from helpers import assert_close, ints, kernels, randn, refused

BOUND = """
Activation AllGather AllReduce AllToAll AsStrided Broadcast Concat Cumsum DynamicNTK Elewise FaUpdate Fill Gather
Gating LayerNorm Linear LinearParallel LinearSparse Multinomial PagedAttention RazorFusionAttention ReduceScatter
ReduceScatterV RelayAttention ReshapeAndCache RmsNorm Rope SelfAttention Slice Softmax Split TopkToppSampling
Transpose
"""
ONLY_IN_CPP = """
AllGatherV AllToAllV AllToAllVV2 BlockCopy CohereLayerNorm FusedAddTopkDiv GatherPreRmsNorm GmmDeqSwigluQuantGmmDeq
GroupTopk GroupedMatmulInplaceAdd GroupedMatmulWithRouting IndexAdd KvCache LayerNormWithStride MlaPreprocess
MmDeqSwigluQuantMmDeq MultiLatentAttention Nonzero NormRopeReshape Onehot Pad PagedCacheLoad Recv Reduce Repeat
ReshapeAndCacheOmni ReshapeAndCacheWithStride RingMLA RmsNormWithStride RopeQConcat ScatterElementsV2 Send SetValue Sort
SwigluQuant Transdata Unpad Where
"""


def elewise(kind):
    return torch_atb.Operation(torch_atb.ElewiseParam(f"elewise_{kind}"))


@pytest.mark.parametrize("name", (BOUND + ONLY_IN_CPP).split())
def test_every_param_is_there_and_prints_as_json(name):
    title, _, text = repr(getattr(torch_atb, f"{name}Param")()).partition(": ")
    assert title == f"{name}Param"
    assert isinstance(json.loads(text), dict)


def test_enum_members_are_attributes_of_the_module():
    assert torch_atb.ACL_BF16 is torch_atb.AclDataType.ACL_BF16
    members = "ACL_BF16 ACL_FORMAT_FRACTAL_NZ TYPE_BNSD QUANT_INT8 DYNAMIC_QUANT_SYMMETRIC ACTIVATION_SIGMOID"
    assert [getattr(torch_atb, name) for name in members.split()] == [27, 29, 1, 2, 1, 8]
    assert torch_atb.COMM_UNDEFINED == -1


def test_lists_and_structs_are_copied():
    axes = [1]
    softmax = torch_atb.SoftmaxParam(axes)
    axes.append(2)
    softmax.axes.append(3)
    assert softmax.axes == [1]

    struct, norm = torch_atb.RmsNormParam.NormParam(), torch_atb.RmsNormParam()
    norm.norm_param = struct
    norm.norm_param.epsilon = 0.5
    assert (struct.epsilon, json.loads(repr(norm).partition(": ")[2])["norm_param"]["epsilon"]) == (1e-5, 0.5)


@pytest.mark.parametrize("axes", [["1"], [1.5], 1, [2**63]])
def test_a_wrong_type_is_a_type_error(axes):
    with pytest.raises(TypeError, match="axes"):
        torch_atb.SoftmaxParam().axes = axes


def test_nodes():
    builder = torch_atb.Builder("Graph")
    x = builder.add_input("x")
    first = builder.add_node([x], elewise("neg"))
    builder.reshape(first.get_output(0), lambda shape: [shape[0] * shape[1]], "flat")
    second = builder.add_node(["flat", builder.add_input("y")], elewise("add"))
    builder.mark_output(second.get_output(0))
    assert second.get_output(0) == "node1_outTensor0_ElewiseOperation"
    assert (first.inTensorIds, first.outTensorIds, second.inTensorIds, second.outTensorIds) == ([0], [3], [3, 1], [2])

    second.set_stream_id(1)
    builder.set_execute_streams([11, 12])
    adding, multiply = builder.build(), elewise("mul")
    second.set_op(multiply)
    assert (first.get_stream_id(), second.get_stream_id(), second.operation) == (0, 1, multiply)
    x, y = randn(2, 3), randn(6)
    assert_close(adding.forward([x, y]), y - x.flatten())
    assert_close(builder.build().forward([x, y]), -y * x.flatten())

    with pytest.raises(IndexError):
        first.get_output(1)
    with refused("expected 1 outputs, got 2"):
        first.set_op(elewise("dynamic_quant"))
    with refused("handles other than 0"):
        builder.set_execute_streams([0])
    with pytest.raises(TypeError):
        first.set_stream_id("1")


def test_graph_builder_chains_nests_and_reuses_names():
    inner = torch_atb.GraphBuilder("Inner").set_input_output(["a"], ["b"]).add_operation(elewise("neg"), ["a"], ["b"])
    graph = (
        torch_atb.GraphBuilder()
        .set_input_output(["x", "y"], ["out", "t"])
        .add_operation(elewise("add"), ["x", "y"], ["t"])
        .reshape("t", lambda shape: [1, *shape], "view")
        .add_operation(elewise("mul"), ["t", "y"], ["t"])
        .add_operation(inner.build(), ["view"], ["out"])
        .build()
    )
    x, y = randn(2, 3), randn(2, 3)
    assert repr(graph) == "op name: GraphOperation, input_num: 2, output_num: 2"
    assert_close(graph.forward([x, y]), [-((x + y) * y)[None], (x + y) * y])


@pytest.mark.parametrize("fuse", [False, True])
def test_graph_builder_writes_an_input_in_place(fuse):
    transpose = torch_atb.Operation(torch_atb.TransposeParam([1, 0]))
    builder = torch_atb.GraphBuilder("InPlace").set_input_output(["x", "y"], ["before", "after"])
    builder.add_operation(transpose, ["x"], ["turned"])
    builder.add_operation(elewise("add"), ["x", "y"], ["x"])
    builder.add_operation(transpose, ["x"], ["x"])
    builder.add_operation(elewise("neg"), ["turned"], ["before"])
    builder.add_operation(elewise("neg"), ["x"], ["after"])
    x, y = randn(40, 40), randn(40, 40)
    old = x.clone()
    before, after = builder.build(fuse=fuse).forward([x, y])
    assert torch.equal(x, (old + y).T)
    assert torch.equal(before, -old.T)
    assert torch.equal(after, -x)


def test_graph_builder_leaves_a_cache_write_as_it_is():
    write = torch_atb.Operation(torch_atb.ReshapeAndCacheParam(kv_cache_cfg=1))
    names = ["key", "cache", "slots"]
    graph = torch_atb.GraphBuilder().set_input_output(names, ["cache"]).add_operation(write, names, ["cache"]).build()
    inputs = [randn(1, 2, 4), torch.zeros(2, 2, 2, 4), ints([3])]
    assert graph.forward(inputs)[0] is inputs[1]
    assert torch.equal(inputs[1][1, 1], inputs[0][0])
    assert kernels(graph, *inputs) == ["reshape_and_cache"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["t"], ["y"], "the unwritten 't'"),
        (["x"], ["t"], "out_names: .* the unwritten 'y'"),
        (["x"], ["y", "z"], "expected 1 names"),
        (["x"], ["view"], "the view 'view'"),
    ],
)
def test_graph_builder_names_what_is_wrong(inputs, outputs, message):
    builder = torch_atb.GraphBuilder("Bad").set_input_output(["x"], ["y"]).reshape("x", list, "view")
    with refused(f"Bad: .*{message}"):
        builder.add_operation(elewise("neg"), inputs, outputs).build()


@pytest.mark.parametrize("size", [-1, 2])
def test_writing_a_slice_leaves_its_source_alone(size):
    builder = torch_atb.Builder()
    x, weight, source = map(builder.add_input, ("x", "weight", "source"))
    part = builder.add_node([source], torch_atb.SliceParam([0, 0], [size, -1])).get_output(0)
    accumulate = torch_atb.LinearParam(has_bias=False, en_accum=True)
    builder.mark_output(builder.add_node([x, weight, part], accumulate).get_output(0))
    x, weight, source = randn(2, 4), randn(3, 4), torch.ones(2, 3)
    assert_close(builder.build().forward([x, weight, source]), x.double() @ weight.double().T + 1)
    assert (source == 1).all()


def test_a_slice_costs_no_copy_where_nothing_is_written():
    builder = torch_atb.Builder()
    halves = builder.add_node([builder.add_input("x")], torch_atb.SplitParam(1))
    builder.mark_output(builder.add_node([halves.get_output(0), halves.get_output(1)], elewise("add")).get_output(0))
    assert kernels(builder.build(), randn(2, 6)) == ["elementwise"]


def test_prof_keeps_each_threads_last_thousand_calls():
    builder = torch_atb.GraphBuilder("Profiled").set_input_output(["x"], ["y"])
    graph, x = builder.add_operation(elewise("neg"), ["x"], ["y"]).build(), randn(3)

    def times(calls):
        for _ in range(calls):
            graph.forward([x])
        return torch_atb.Prof.get_prof_stats().get_run_time_stats("Profiled")

    assert times(0) == []
    first = times(2)
    assert [type(time) for time in first] == [int, int]
    assert first[0] > 0
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(times, 1001).result()) == 1000
    assert times(0) == first


def test_set_buffer_size(monkeypatch):
    def arena_size():
        elewise("neg").forward([randn(3)])
        return memory.thread.arenas[-1].size

    monkeypatch.setattr(memory.Arena, "least_size", 0)
    torch_atb.set_buffer_size(3 << 20)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(arena_size).result() == 3 << 20
    with refused("size: expected from 0"):
        torch_atb.set_buffer_size(-1)
