"""A small classification problem with duplicate rows, and its precomputed matrices."""

import dense_reference
import numpy as np

random = np.random.default_rng(0)
X, NEW = random.uniform(size=(40, 2)), random.uniform(size=(5, 2))
X[[7, 30]] = X[3]
y = np.array(["c", "a", "b"])[(X.sum(axis=1) * 1.5 + random.normal(0, 0.4, 40)).clip(0, 2).astype(int)]
y[[3, 7, 30]] = "a", "b", "a"
Y = 1.0 * (y[:, None] == np.unique(y))
K, K_NEW, V = (
    dense_reference.compute_rbf(X, X, 2.0),
    dense_reference.compute_rbf(NEW, X, 2.0),
    dense_reference.compute_universum_v(X),
)
PHI = np.column_stack([X[:, 0], X[:, 1] > 0.5])
RBF = {"kernel": {"use": "kernel.rbf", "delta": 2.0}, "transforms": []}
