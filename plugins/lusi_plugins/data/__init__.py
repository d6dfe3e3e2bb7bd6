"""Built-in data sources."""

from lusi_engine import hookimpl

IMAGE_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jpe": "JPEG",
    ".jfif": "JPEG",
    ".bmp": "BMP",
    ".gif": "GIF",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
    ".pgm": "PPM",
    ".ppm": "PPM",
    ".pbm": "PPM",
    ".pnm": "PPM",
}
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "data.digits": f"{__name__}.arrays:Digits",
        "data.folder": f"{__name__}.images:ImageDirectory",
        "data.generated": f"{__name__}.generated:Generated",
        "data.idx": f"{__name__}.arrays:Idx",
        "data.joined": f"{__name__}.joined:Joined",
        "data.npz": f"{__name__}.arrays:Npz",
        "data.openml": f"{__name__}.table:OpenML",
        "data.table": f"{__name__}.table:TableFile",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    """Map file name patterns to readers. The CLI uses the reader whose pattern matches the file name.

    A directory has two names: NAME/, and NAME/.SUFFIX/ with the most common suffix of its files.
    """
    patterns = {
        "data.openml": ["openml:*"],
        "data.folder": ["*/", *(f"*{suffix}" for suffix in IMAGE_FORMATS)],
        "data.table": [f"*/{suffix}/" for suffix in PARQUET_SUFFIXES],
        "data.npz": ["*.npz", "*.npy"],
        "data.idx": ["*-ubyte", "*-ubyte.*", "*.idx", "*.idx.*"],
    }
    readers = {f"reader of {pattern}": name for name in patterns for pattern in patterns[name]}
    starters = {  # What `lusi init` writes.
        "starter evaluation": "evaluate.compare",
        "starter baseline": "classifier.logistic",
        "starter rule": "predicate.box",
        "starter split": "split.kfold",
        "starter split of many rows": "split.holdout",
        "starter split of an official test": "split.given",
    }
    return {"reader": "data.table", **readers, **starters}
