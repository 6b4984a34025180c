"""Linear heads in closed form: ridge regression, whose out-of-fold predictions need no refitting."""

from dataclasses import dataclass

import numpy as np
import scipy  # loads each submodule on first use
from threadpoolctl import threadpool_limits

from ensemble.data.splits import group_rows

_PENALTIES = (0.1, 0.4, 2.0)  # relative to the mean squared norm of the features; noisy labels need the last
_LOG_SCALE_BOUNDS = (0.0, 4.5)


@dataclass(frozen=True)
class RidgeFit:
    coefficients: np.ndarray  # examples × classes; the kernel of the head is `features.T @ coefficients`
    bias: np.ndarray
    probabilities: np.ndarray  # of each example, from a fit without its fold


def limit_blas_threads() -> threadpool_limits:
    """Return a context with one BLAS thread, because rounding depends on the thread count."""
    import scipy.linalg  # noqa: F401  # the limit covers only loaded libraries, and SciPy has its own BLAS

    return threadpool_limits(1)


def fit_ridge(gram: np.ndarray, targets: np.ndarray, fold_ids: np.ndarray) -> RidgeFit:
    """Fit logits to the probabilities in `targets`, given the Gram matrix of centered features.

    The penalty and the scale of the logits minimize the out-of-fold error.
    """
    norm = gram.diagonal().mean() + 1e-20
    kernel = (gram / norm + 1).astype(np.float32)  # the constant fits the bias
    folds = [rows for rows in group_rows(fold_ids) if len(rows) > 1]

    def fit_with_penalty(penalty: float) -> RidgeFit:
        inverse = scipy.linalg.inv(kernel + np.diag(np.full(len(gram), penalty, np.float32)), assume_a="pos")
        coefficients = inverse @ targets
        residuals = coefficients / inverse.diagonal()[:, None]
        for rows in folds:
            residuals[rows] = np.linalg.solve(inverse[np.ix_(rows, rows)], coefficients[rows])
        scale = _fit_logit_scale(targets - residuals, targets)
        probabilities = scipy.special.softmax(scale * (targets - residuals), axis=1)
        return RidgeFit(scale * coefficients / norm, scale * coefficients.sum(0), probabilities)

    return min(map(fit_with_penalty, _PENALTIES), key=lambda fit: compute_brier_score(fit.probabilities, targets))


def compute_brier_score(probabilities: np.ndarray, targets: np.ndarray) -> float:
    return float(np.square(probabilities - targets).sum(1).mean())


def _fit_logit_scale(logits: np.ndarray, targets: np.ndarray) -> float:
    """Smooth the targets by one example, so that the scale stays finite if there are no errors."""
    smoothed = (len(targets) * targets + 1 / targets.shape[1]) / (len(targets) + 1)

    def compute_loss(log_scale: float) -> float:
        return -float((smoothed * scipy.special.log_softmax(float(np.exp(log_scale)) * logits, axis=1)).sum())

    result = scipy.optimize.minimize_scalar(compute_loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 0.02})
    return float(np.exp(result.x))
