import numpy as np


def compute_similarity(distances):
    return np.exp(-distances / 2)
