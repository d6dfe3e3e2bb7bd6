"""The method with dense matrices and actual refits: the reference implementation for every fast path."""

import numpy as np
from scipy.spatial.distance import cdist


def compute_rbf(left, right, delta):
    return np.exp(-delta * cdist(left, right, "sqeuclidean"))


def compute_universum_v(X):
    dominated = (X[None, :, :] >= X[:, None, :]).all(axis=2).astype(float)
    v = dominated @ dominated.T
    return v / v.diagonal().mean()


def compute_soft_m(phi):
    phi = phi[:, np.abs(phi).sum(axis=0) > 0]
    return (phi / (phi**2).sum(axis=0)) @ phi.T / max(1, phi.shape[1])


def solve_dense(K, W, Y, gamma, hard=None):
    """Return A and c that minimise rᵀWr + γAᵀKA subject to hardᵀr = 0, from the conditions γA = Wr +
    hard·μ.
    """
    n = len(K)
    hard = np.zeros((n, 0)) if hard is None else hard
    m, one = hard.shape[1], np.ones((n, 1))
    system = np.block(
        [
            [W @ K + gamma * np.eye(n), W @ one, -hard],
            [one.T, np.zeros((1, 1 + m))],
            [hard.T @ K, hard.T @ one, np.zeros((m, m))],
        ]
    )
    solution = np.linalg.lstsq(
        system, np.vstack([W @ Y, np.zeros((1, Y.shape[1])), hard.T @ Y]), rcond=1e-13
    )[0]
    return solution[:n], solution[n]


def refit_without_rows(rows, *problem):
    """Return f at the first of `rows`, from a fit without `rows`."""
    return refit_block(rows, *problem)[0]


def refit_block(rows, K, W, Y, gamma, hard=None):
    """Return f at `rows`, from a fit without them."""
    train_indices = np.setdiff1d(np.arange(len(K)), rows)
    train_block = np.ix_(train_indices, train_indices)
    A, c = solve_dense(
        K[train_block], W[train_block], Y[train_indices], gamma, None if hard is None else hard[train_indices]
    )
    return K[np.ix_(np.ravel(rows), train_indices)] @ A + c
