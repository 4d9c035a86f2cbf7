"""The likelihood's precision over θ, recovered from the solver workspaces that version 1 stored.

A version 1 file need not hold the data, so the workspace is the only source. The parts of the
precision that the prior makes irrelevant cannot be recovered, and do not affect any result.

`frame` has the factors `own` of Σ and `features` of Ω, the deviations' scales `free`, the
`loadings`, and the effects' scales `spread`. "Whitened" means with Ω's factor removed.
"""

import numpy as np

from gmgig_ppl.io.archive import Document


def recover_precision(
    solver: Document, frame: Document, residual_cov: np.ndarray, task_weights: np.ndarray
) -> Document:
    """Return the version 2 document `likelihood_precision`."""
    D = len(frame["features"])
    P = frame["spread"].shape[1]
    # The inverse of the transposed factor of diag(Ω, I), which is triangular.
    unwhiten = np.eye(P)
    unwhiten[:D, :D] = np.linalg.inv(_to_dense(frame["features"]).T)

    if solver["class"] == "Kronecker":
        eigenvectors = unwhiten[:D, :D] @ solver["columns"]
        gram = np.zeros((P, P))
        gram[:D, :D] = (eigenvectors * solver["gram_values"]) @ eigenvectors.T
        gram[D, D] = task_weights[0]
        return {"type": "kronecker", "residual_cov": residual_cov, "gram": gram}
    if solver["class"] == "Blocks":
        blocks = unwhiten @ _recover_whitened_blocks(solver, frame) @ unwhiten.T
        return {"type": "block_diagonal", "blocks": blocks}
    if solver["class"] != "Dense":
        raise KeyError(solver["class"])
    whitened = _recover_whitened_matrix(solver, frame)
    matrix = np.einsum("ia,taub,jb->tiuj", unwhiten, whitened, unwhiten, optimize=True)
    return {"type": "dense", "matrix": matrix}


def _to_dense(factor: np.ndarray) -> np.ndarray:
    return np.diag(factor) if factor.ndim == 1 else factor


def _invert_covariance(upper_factor: np.ndarray) -> np.ndarray:
    inverse_factor = np.linalg.inv(upper_factor)
    return inverse_factor.mT @ inverse_factor


def _recover_whitened_blocks(solver: Document, frame: Document) -> np.ndarray:
    """Return each task's whitened precision G, (d, P, P).

    With the task's prior scales s, `local` is a factor of C = (I + s G s)⁻¹, and `reaction` is
    C s G. That gives the rows of G with s > 0. The other rows belong to the common coefficients,
    for which only the sum of G over tasks matters, and the factor `shared` holds that sum.
    """
    d, P, _ = solver["local"].shape
    D = len(frame["features"])
    scales = np.hstack([np.tile(frame["own"][:, None], D), frame["free"]])
    inverse_factor = np.linalg.inv(solver["local"])
    scaled_blocks = inverse_factor.mT @ (inverse_factor @ solver["reaction"])
    is_common = scales.max(0) == 0
    blocks = scaled_blocks / np.where(is_common, np.inf, scales)[:, :, None]
    blocks = (blocks + blocks.mT) / np.where(is_common | is_common[:, None], 1, 2)
    if not is_common.any():
        return blocks

    common = np.flatnonzero(is_common)
    effect_row = frame["spread"][:, common[0]].argmax()
    entries = effect_row * P + common
    effect_scales = frame["spread"][effect_row, common]
    effect_precision = _invert_covariance(solver["shared"])[np.ix_(entries, entries)]
    complement = (effect_precision - np.eye(len(common))) / np.outer(effect_scales, effect_scales)
    eliminated = scaled_blocks[:, :, common].mT @ solver["reaction"][:, :, common]
    blocks[:, common[:, None], common] = eliminated + complement / d
    return blocks


def _recover_whitened_matrix(solver: Document, frame: Document) -> np.ndarray:
    """Return the whitened precision G, (d, P, d, P).

    `root` is a factor of (I + Aᵀ G A)⁻¹, where A maps each column of z to the same column of θ.
    """
    d, Q = frame["loadings"].shape
    D = len(frame["features"])
    P = frame["spread"].shape[1]
    right_inverses = np.zeros((P, d + Q, d))
    for column in range(P):
        deviations = frame["own"] if column < D else frame["free"][:, column - D]
        A = np.hstack([_to_dense(deviations), frame["loadings"] * frame["spread"][:, column]])
        norms = np.linalg.norm(A, axis=1)
        right_inverses[column] = np.linalg.pinv(A / norms[:, None]) / norms
    size = (d + Q) * P
    z_precision = (_invert_covariance(solver["root"]) - np.eye(size)).reshape(d + Q, P, d + Q, P)
    half = np.einsum("irt,risj->tisj", right_inverses, z_precision, optimize=True)
    return np.einsum("tisj,jsu->tiuj", half, right_inverses, optimize=True)
