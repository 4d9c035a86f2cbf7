"""The public entry points, and the `Posterior` facade over a `FitResult`."""
