"""The numerics of the MGIG distribution, as pure JAX functions of unbatched parameters.

MGIG(Ψ, Φ, ν) is the distribution of a p × p positive definite matrix G with density

    |G|^(ν − (p+1)/2) etr(−ΨG⁻¹/2 − ΦG/2) / Z,    where etr(A) = exp(tr A).

Every computation first reduces G to the canonical form H ~ MGIG(diag(y), I, a) with a ≥ 0.

| Symbol | Name in the code | Meaning |
|---|---|---|
| y | `eigenvalues` | the eigenvalues of ΦΨ, shape (p,) |
| a | `concentration` | the absolute value of ν |
| L | `factor` | the lower Cholesky factor of H |
| Lₖₖ² | `pivot` | the Schur complement of the leading k × k block in the next larger block |
| K | `inverse` | H⁻¹ |

The *gap* is a ≤ (p − 1)/2, where no Wishart distribution has 2a degrees of freedom.

The entry points are `moments.run_estimator`, `sampling.sample_mgig_factors`, `summaries` and `gig`.
"""

from gmgig_ppl.distributions._mgig.gig import log_bessel_k
from gmgig_ppl.distributions._mgig.moments import MGIGMoments
from gmgig_ppl.distributions._mgig.sampling import sample_mgig

__all__ = ["MGIGMoments", "log_bessel_k", "sample_mgig"]
