"""What turns a declared unit call into a function for users, and an operator in `torch.ops.atb_py`."""

from atb_py.calls.publishing import publish

__all__ = ["publish"]
