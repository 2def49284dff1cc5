"""The tilings for routing, and the products of a mixture of experts."""
