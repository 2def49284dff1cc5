"""The tilings for operations that carry a state from token to token."""
