"""The operations for matrix products."""
