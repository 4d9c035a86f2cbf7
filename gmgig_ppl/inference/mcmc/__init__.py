"""Gibbs sampling and NUTS, both initialized and preconditioned by EM."""
