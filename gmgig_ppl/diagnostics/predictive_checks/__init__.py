"""Posterior predictive checks of a fitted model. `runner.run_model_checks` is the entry point."""
