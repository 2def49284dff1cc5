"""The operations for views, copies and gathers."""
