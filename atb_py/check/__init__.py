"""The one list of cases that every back end is held to."""
