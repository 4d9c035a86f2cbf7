"""Conversion of arrays, frames and formulas to numeric observations and sufficient statistics.

There are three input paths:

- Training: `streaming.read_dataset` infers a `Schema` and returns a `Dataset`.
- Prediction: `prediction_input.PredictionInput` reads new rows with that `Schema`.
- Direct calls of the NumPyro model: `model_arguments.read_model_arguments`.

Each produces `Observations`. In array shapes, N is the number of rows, d the number of tasks, D the
number of features and q the number of task covariates.
"""
