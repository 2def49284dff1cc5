"""Plug-ins for other libraries. Each loads its library on use."""
