"""Muon in numpy and float64, on whole weights."""

import numpy as np

SETTINGS = {"lr": 0.05, "weight_decay": 0.2, "momentum": 0.8}


def orthogonalised(matrix):
    """By its singular values, so that it shares no arithmetic with the iteration on matrices."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / max(np.linalg.norm(values), 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def change(start, grads, shape=None, is_transposed=False):
    """What the steps add to a weight that is [matrices, rows, columns] of `shape`. A gradient may be None."""
    shape = shape or (1, *start.shape)
    weight, buffer, (lr, decay, momentum) = start.astype(np.float64), 0, SETTINGS.values()
    rate = lr * max(1, shape[2] / shape[1] if is_transposed else shape[1] / shape[2]) ** 0.5
    for grad in grads:
        if grad is not None:
            buffer = momentum * buffer + (1 - momentum) * grad.astype(np.float64)
            direction = ((1 - momentum) * grad + momentum * buffer).reshape(shape)
            weight = weight * (1 - lr * decay) - rate * np.reshape(list(map(orthogonalised, direction)), start.shape)
    return weight - start


def assert_near(found, expected, tolerance=1e-4, label=""):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected), label
