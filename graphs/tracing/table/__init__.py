"""The one table from torch's operators to our ops, in a file for each subject.

A row takes the arguments of torch's schema, with traced tensors. It may call torch in turn. It raises `Declined`, or
lets an op refuse, to leave a call to torch's decomposition or to a torch step.
"""

from atb_py.graphs.tracing.table import arithmetic, creation, indexing, layers, reductions, views  # noqa: F401
from atb_py.graphs.tracing.table.rows import ROWS, Declined, decomposition_of

__all__ = ["ROWS", "Declined", "decomposition_of"]
