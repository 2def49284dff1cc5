"""The tilings for arithmetic on each element, and plain reductions."""
