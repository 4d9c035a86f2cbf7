"""Moments in the user's units, predictive distributions, and tasks that were not in the fit."""
