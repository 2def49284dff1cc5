"""Routing, and what stands around the grouped product."""
