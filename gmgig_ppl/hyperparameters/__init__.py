"""Empirical Bayes: default priors, their scales, and the selection of rank and structure."""
