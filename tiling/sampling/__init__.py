"""The tilings for sorting and sampling."""
