"""Last stage: a call finds its plan in the cache, and launches it."""
