"""What cases need. Each is held to its ops' references in float64, under the contract's tolerances."""

from atb_py.check.case import Case, Tensors, group
from atb_py.check.run import failures

__all__ = ["Case", "Tensors", "failures", "group"]
