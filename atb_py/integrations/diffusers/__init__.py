"""Attention processors for diffusers, built on NormRopeConcat."""
