"""The tilings for views, copies and gathers."""
