"""The tilings for matrix products."""
