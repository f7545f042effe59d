"""Class-balanced logistic regression, with the objective of scikit-learn's.

Every labeled ranking fits it for its baseline. Importing scikit-learn would take a quarter of the
time of a cached ranking.
"""

from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from depara.core.arrays import Floats, Integers

_MAX_ITERATIONS = 1000
_CURVATURE = 0.03  # a typical p · (1 − p) of the fitted probabilities
_GRADIENT_TOLERANCE = 1e-4
# Each iteration alternates between NumPy's and SciPy's BLAS, whose idle threads spin. Below this
# size of a product, that costs more than the threads gain.
_MIN_THREADED_MACS = 1e9


def predict_logits(train: Floats, labels: Integers, test: Floats, class_count: int) -> Floats:
    """Fit ``LogisticRegression(class_weight="balanced")``, and apply it to ``test``.

    Args:
        train: The training features: (n, d).
        labels: Their class indices: (n,).
        test: The features to predict: (m, d).
        class_count: The number of classes, including any that ``labels`` lacks.

    Returns:
        (m, class_count). A class that ``labels`` lacks has the logit −∞.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    classes, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    one_hot = np.eye(len(classes), dtype=train.dtype)[indices]
    image_weights = (1 / (len(classes) * counts[indices, None])).astype(train.dtype)
    # For two classes, scikit-learn penalizes the difference of these two weight vectors.
    penalty = (2 if len(classes) == 2 else 1) / len(train)

    # Dividing each row of parameters by the root of its approximate curvature leaves the optimum
    # unchanged. For principal components, it takes a fraction of the iterations.
    scales = (_CURVATURE * np.r_[(train**2).mean(axis=0), 1] + penalty)[:, None] ** -0.5

    def unpack_parameters(parameters: Floats) -> tuple[Floats, Floats]:
        matrix = (parameters.reshape(-1, len(classes)) * scales).astype(train.dtype)
        return matrix[:-1], matrix[-1]

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        weight, bias = unpack_parameters(parameters)
        log_probabilities = log_softmax(train @ weight + bias, axis=1)
        errors = (np.exp(log_probabilities) - one_hot) * image_weights
        cross_entropy = -(log_probabilities * one_hot * image_weights).sum(dtype=float)
        gradient = np.vstack([train.T @ errors + penalty * weight, errors.sum(axis=0)], dtype=float)
        loss = cross_entropy + penalty / 2 * (weight**2).sum(dtype=float)
        return loss, (gradient * scales).ravel()

    is_small = train.size * len(classes) < _MIN_THREADED_MACS
    with _find_thread_pools().limit(limits=1 if is_small else None, user_api="blas"):
        solution = minimize(
            compute_loss_and_gradient,
            np.zeros((train.shape[1] + 1) * len(classes)),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE, "ftol": 0},
        )
    weight, bias = unpack_parameters(solution.x)
    logits = np.full((len(test), class_count), -np.inf)
    logits[:, classes] = test @ weight + bias
    return logits


@cache
def _find_thread_pools() -> ThreadpoolController:
    """Find the loaded libraries' thread pools. Call it after importing SciPy, which has its own."""
    return ThreadpoolController()
