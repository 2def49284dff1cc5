"""The geometry of the CPU's matrix products."""

PANEL = 32  # output columns that lie side by side for each step of the reduction
TILE_ROWS = 6  # rows whose sums stay in registers together
