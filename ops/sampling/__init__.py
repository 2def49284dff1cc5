"""The operations for sorting and sampling."""
