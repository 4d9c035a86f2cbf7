"""Summaries and checks of a `FitResult`, and its export to ArviZ."""
