"""`atb ops`."""


def ops() -> None:
    """List the operations, and how each runs on each device."""
