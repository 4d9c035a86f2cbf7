"""The Gaussian conditional of all coefficients, with one solver per structure of its precision."""
