"""Synthetic comments, in which one word determines the class."""

import numpy as np
import pandas as pd

from lusi_engine import Dataset
from lusi_engine.parsing.frames import parse_frame

ALPHABETS = {
    "latin": ("abcdefghijklmnoprstu", " "),
    "hindi": ("कखगचजतदनपबमरलसािीुे", " "),
    "chinese": ("".join(map(chr, range(0x4E00, 0x4E60))), ""),
    "thai": ("กขคงจดตนบปมยรลวสาิี่้", ""),
}


def generate_vocabulary(script="latin"):
    """Return 40 random words in `script`. The first two indicate the classes."""
    random = np.random.default_rng(0)
    return ["".join(random.choice(list(ALPHABETS[script][0]), 5)) for _ in range(40)]


def generate_comments(count, script="latin", seed=0, length=8):
    """Return `count` texts and their binary labels."""
    random, vocabulary = np.random.default_rng(seed), generate_vocabulary(script)
    labels = random.permutation(count) % 2
    chosen = ([vocabulary[label], *random.choice(vocabulary[2:], length)] for label in labels)
    return [ALPHABETS[script][1].join(random.permutation(comment_words)) for comment_words in chosen], labels


def sample_comments(count=40):
    texts, labels = generate_comments(count)
    frame = pd.DataFrame({"comment": texts, "age": np.random.default_rng(0).normal(labels)})
    return Dataset.of(parse_frame(frame), np.array(["no", "yes"])[labels])
