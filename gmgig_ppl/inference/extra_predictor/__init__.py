"""Inference for the sites of `extra_predictor`, whose mean EM treats as an offset."""
