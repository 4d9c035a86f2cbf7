"""Variational EM: closed-form coordinate ascent on the ELBO."""
