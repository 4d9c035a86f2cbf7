"""The methods that Yang, Li and Zhang (2013) compare against, one per module.

Each module's `fit(X, Y)` takes paired rows, X (N, d, D) and labels Y (N, d) of ±1, and returns a
`LinearModel`. Its `solve` fits one setting of the hyperparameters. In the objectives, W is (d, D),
and L(W) is half the mean squared error of each task, summed over tasks.

The baselines were not verified against their original papers, so each module states the formulation
that it implements.
"""
