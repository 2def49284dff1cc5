"""The tilings for attention, and the rope and the caches that feed it."""
