"""A call declared outside the library, after it was imported, and what is derived from any declaration."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import atb_py as atb
from atb_py.calls.publishing import publish
from atb_py.ops.base.call import Call, Operator, unit_call
from atb_py.ops.pad import Pad, pad

# In a process of its own, as an operator stays defined.
OUTSIDE = '''
from dataclasses import dataclass
import torch, atb_py as atb
from atb_py.calls.publishing import publish
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Choice

class Side(Choice):
    ABOVE = 0
    BELOW = 1

@dataclass(frozen=True)
class Limit(Op):
    inputs = ("x",)
    bound: float
    side: Side
    def infer(self, x):
        return [x]
    def reference(self, x):
        return [x.clamp(min=self.bound) if self.side else x.clamp(max=self.bound)]

@publish
@unit_call()
def limit(
    x: torch.Tensor, bound: float = 0.5, *, side: Side | str = "above", out: torch.Tensor | None = None
) -> Call[torch.Tensor]:
    """Clamps one side."""
    return Call(Limit, x, out=out, bound=bound, side=side)

operator = torch.ops.atb_py.limit.default
assert str(operator._schema) == "atb_py::limit(Tensor x, float bound=0.5, int side=0) -> Tensor", operator._schema
x, out = torch.randn(9), torch.empty(9)
assert limit(x, out=out) is out and out.equal(x.clamp(max=0.5)) and operator(x).equal(out)

class Module(torch.nn.Module):
    def forward(self, x):
        return limit(x * 2, 0.1, side="below")

exported = torch.export.export(Module(), (x,))
assert operator in {node.target for node in exported.graph.nodes}
for way in (atb.graph(Module()), exported.module(), torch.compile(Module(), backend="atb", fullgraph=True)):
    assert way(x).equal((x * 2).clamp(min=0.1))
'''


def test_a_call_from_another_package_works_in_every_way():
    subprocess.run([sys.executable, "-c", OUTSIDE], check=True)


def test_the_released_operators_keep_their_schemas():
    released = (Path(__file__).parents[2] / "torch_operators.txt").read_text().splitlines()
    assert set(released) <= {str(schema) for schema in torch._C._jit_get_all_schemas()}


def test_a_name_that_is_taken_is_refused_and_nothing_is_defined():
    def last(x: torch.Tensor, lengths: torch.Tensor) -> Call[torch.Tensor]:
        return Call(Pad, x, lengths)

    with pytest.raises(atb.AtbError, match=r"last: name: expected a free one, got that of torch\.ops\.atb_py\.rope_q"):
        publish(unit_call(Operator("last"), Operator("rope_q"))(last))
    assert not hasattr(torch.ops.atb_py, "last")


def test_a_signature_without_a_schema_is_refused():
    def untyped(x, lengths) -> Call[torch.Tensor]: ...
    def unwrapped(x: torch.Tensor) -> torch.Tensor: ...

    with pytest.raises(atb.AtbError, match="untyped: x: expected a type"):
        publish(unit_call()(untyped))
    with pytest.raises(atb.AtbError, match="unwrapped: the return annotation: expected Call"):
        unit_call()(unwrapped)


def test_a_published_call_is_an_ordinary_function():
    assert pickle.loads(pickle.dumps(atb.pad)) is atb.pad
    assert inspect.signature(atb.pad).return_annotation is torch.Tensor
    assert atb.pad.__doc__.startswith("Each sequence's last row")
    assert atb.pad.__code__ is not atb.trig.__code__


def test_a_declared_call_serves_traced_tensors_only():
    x, lengths = torch.randn(3, 4), torch.tensor([1, 2])
    assert atb.graph(lambda x, lengths: pad(x, lengths))(x, lengths).equal(atb.pad(x, lengths))
    with pytest.raises(atb.AtbError, match="pad: expected a traced tensor"):
        pad(x, lengths)
