"""Runs pipelines/digits.toml as a user would, and draws its figure."""

import time

from common import print_rows
from curves import BLUE, RED, compute_error_curves, draw_curves

LINES = {
    "svm": ("SVM on pixels", RED, "--"),
    "lusi_on_pixels": ("LUSI on pixels", BLUE, "--"),
    "svm_on_features": ("SVM on LUSI's features", RED, "-"),
    "lusi": ("LUSI", BLUE, "-"),
    "lusi_without_invariants": ("LUSI without its invariants", "black", ":"),
}

if __name__ == "__main__":
    start = time.perf_counter()
    errors = compute_error_curves("digits")
    print(f"The run took {time.perf_counter() - start:.1f} seconds.")
    ratios = errors.sum() / errors["svm"].sum()
    print_rows(
        [{"classifier": name, **errors[name].rename(str), "errors_over_svm": ratios[name]} for name in LINES]
    )
    draw_curves("digits", errors, LINES, "Training images")
