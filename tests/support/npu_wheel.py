"""torch_npu as far as it can be had without CANN: the wheel's schemas and meta functions, over stand-ins on the CPU.

The wheel is only read. Installed, it would break `import torch`.
"""

import ast
import contextlib
import importlib.util
import math
import re
import zipfile
from collections import Counter
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import npu_operators
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from atb_py.kernels.accelerator.ascend import library
from atb_py.kernels.accelerator.ascend.vendor import Ascend

from simulated import Graph, Stream, planning_for

OPERATORS = [name for name in vars(npu_operators) if name.startswith("npu_")]
LISTED = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
ND, NZ = 2, 29
_called = Counter()


@cache
def wheel():
    [path] = Path(importlib.util.find_spec("ascendnpuir").origin).parents[1].glob("wheels/torch_npu-*.whl")
    return zipfile.ZipFile(path)


@cache
def schema(name):
    return re.search(rf"func: ({name}\(.*)", wheel().read(LISTED).decode())[1]


@cache
def _meta_functions():
    """Without their decorators, which would register some hundreds of operators."""
    module, scope, found = ast.parse(wheel().read("torch_npu/op_plugin/meta/_meta_registrations.py")), {}, {}
    scope.update(torch=torch, math=math, torch_npu=mock.Mock())
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.Assign) and "Library" not in ast.dump(
            node.value if isinstance(node, ast.Assign) else node.args
        ):
            decorators, node.decorator_list = getattr(node, "decorator_list", []), []
            with contextlib.suppress(AttributeError, NameError):  # for dtypes and modules that only the real one has
                exec(compile(ast.Module([node], []), "the wheel", "exec"), scope)
                found |= {ast.literal_eval(call.args[1]): scope[node.name] for call in decorators}
    return found


def _checked(name, *args, **kwargs):
    _called[name] += 1
    results = getattr(npu_operators, name)(*args, **kwargs)
    if name == "npu_convert_weight_to_int4pack":  # the wheel has no meta function for it
        return results
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    declared = _meta_functions()[name](*args, **kwargs)
    assert [(x.shape, x.dtype) for x in tree_leaves(results)] == [(x.shape, x.dtype) for x in tree_leaves(declared)]
    return results


@cache
def _library():
    """torch's dispatcher then holds each call to the wheel's schema."""
    operators = torch.library.Library("npu", "DEF")
    for name in OPERATORS:
        operators.define(schema(name))
        operators.impl(name, partial(_checked, name), "CPU")
    return operators


class Fractals(torch.Tensor):
    """A matrix in the NZ layout. Read as bytes or through a view, it is all NaN; only products and casts know it."""

    @staticmethod
    def of(values):
        opaque = torch.full_like(values, math.nan).as_subclass(Fractals)
        opaque.plain = values
        return opaque

    @classmethod
    def __torch_function__(cls, function, _types, args=(), kwargs=None):
        if function in (torch.Tensor.t, torch.Tensor.float):
            _called["NZ"] += 1
            return function(args[0].plain)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class RecordedGraph(Graph):
    """Replays the very operators that it saw, on their tensors. No Python of the plan runs again."""

    def __init__(self):
        super().__init__()
        self.updatable, self.updated, awaited = [], False, []
        self.graph_dispatch_mode = SimpleNamespace(update_stream=SimpleNamespace(wait_stream=awaited.append))
        self._awaited = awaited

    def update(self, cpu_update_input):
        assert len(self._awaited) > self.replays, "the update could overtake the last replay"
        for kwargs, changes in zip(self.updatable, cpu_update_input, strict=True):
            assert changes.keys() <= kwargs.keys()
            kwargs.update(changes)
        self.updated = True

    def replay(self):
        assert self.updated or not self.updatable, "the graph would wait for its update for ever"
        self.replays, self.updated = self.replays + 1, False
        for function, args, kwargs, results in self.runs:
            for place, result in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                place.copy_(result)


class _Recording(TorchDispatchMode):
    """It also runs the operators, which a real capture does not. That writes again what the run before it wrote."""

    def __init__(self, graph, updatable):
        super().__init__()
        self.graph, self.updatable = graph, updatable

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        results, name = function(*args, **(kwargs := dict(kwargs or {}))), function.__name__
        assert not re.match("_local_scalar|nonzero|_?unique|masked_select|equal", name), "a wait within a capture"
        if self.updatable and name.startswith("npu_fused_infer_attention_score_v2"):
            self.graph.updatable.append(kwargs)
        if not (function.is_view or re.match("set_|empty|new_empty|_unsafe_view", name)):
            self.graph.runs.append((function, args, kwargs, results))
        return results


class _NoLists(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        assert function is not torch.Tensor.tolist, "a wait within a capture"
        return function(*args, **kwargs or {})


class StandIn:
    """For the module `torch_npu`."""

    def __init__(self):
        _library()
        _called.clear()
        self.called, self.graphs, self._capturing, stream = _called, [], False, Stream()
        vars(self).update({name: getattr(torch.ops.npu, name) for name in OPERATORS})
        self.npu = SimpleNamespace(
            NPUGraph=lambda: self.graphs.append(RecordedGraph()) or self.graphs[-1],
            Stream=Stream,
            config=SimpleNamespace(allow_internal_format=False),
            current_stream=lambda _=None: stream,
            device=contextlib.nullcontext,
            empty_cache=lambda: None,
            get_device_properties=lambda _: SimpleNamespace(vector_core_num=40, cube_core_num=20),
            graph=self._capture,
            is_current_stream_capturing=lambda: self._capturing,
            set_stream=lambda _: None,
            mem_get_info=lambda _: (1 << 30, 1 << 30),
        )
        self._C = SimpleNamespace(_npu_getOption=lambda _: b"enable" * self.npu.config.allow_internal_format)

    def npu_format_cast(self, x, acl_format):
        assert self.npu.config.allow_internal_format
        assert acl_format in (ND, NZ)
        return Fractals.of(x.clone()) if acl_format == NZ else getattr(x, "plain", x)

    @contextlib.contextmanager
    def _capture(self, graph, auto_dispatch_capture=False, **_options):
        self._capturing = True
        mode = _Recording(graph, auto_dispatch_capture).__enter__()
        try:
            with _NoLists():
                yield
        finally:
            self._capturing = False
            self.end_capture()  # as in the wheel, an error here leaves the mode on
            mode.__exit__(None, None, None)

    def end_capture(self):
        pass


@contextlib.contextmanager
def on_ascend(monkeypatch, *, triton):
    """Within this, plans for CPU tensors are made by the real Ascend vendor. Gives the stand-in for torch_npu."""
    stand_in = StandIn()  # which stays out of sys.modules, where transformers would find it
    monkeypatch.setattr(library, "importlib", SimpleNamespace(import_module={"torch_npu": stand_in}.__getitem__))
    monkeypatch.setattr(Ascend, "upload", lambda _self, values, _device: values)
    if not triton:
        find = importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "triton" and find(name, *rest))
    with planning_for(Ascend(), monkeypatch):
        yield stand_in
