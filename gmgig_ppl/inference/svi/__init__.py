"""Stochastic variational inference, with a guide that EM initializes."""
