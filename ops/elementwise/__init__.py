"""The operations for arithmetic on each element, and plain reductions."""
