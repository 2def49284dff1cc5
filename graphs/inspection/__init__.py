"""Seeing into a graph: the text and the page that `explain` gives, the time of each launch, and the debug mode."""
