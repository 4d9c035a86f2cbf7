"""The likelihood as the engines see it: a quadratic in θ, given an auxiliary state."""
