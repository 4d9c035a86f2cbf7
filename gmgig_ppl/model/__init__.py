"""The declared model: its options, priors, terms and families, and its NumPyro model function."""
