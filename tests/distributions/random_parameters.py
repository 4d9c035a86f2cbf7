"""Random dense MGIG parameters."""

import numpy as np
from scipy import stats


def generate_parameters(seed, p=2):
    """Return Ψ, Φ, ν and a random invertible p × p matrix."""
    rng = np.random.default_rng(seed)
    psi, phi = stats.wishart(p + 1, np.eye(p)).rvs(2, random_state=rng) * 10 ** rng.uniform(-1, 1)
    nu = rng.normal() * p
    transform = rng.normal(size=(p, p))
    return psi, phi, nu, transform
