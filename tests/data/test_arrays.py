import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from lusi_engine import LusiError, Rows, limits
from lusi_engine.storage import read_model
from lusi_plugins.data.arrays import Digits, Idx, Npz
from lusi_plugins.data.generated import Generated
from lusi_plugins.data.images import ImageDirectory

IMAGES = np.random.default_rng(0).integers(256, size=(12, 4, 6), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) // 2 % 3


def test_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    data, expected = Digits().load(), load_digits()
    np.testing.assert_array_equal(data.rows.images(), expected.images)
    np.testing.assert_array_equal(data.classes[data.labels], expected.target)
    subset = Digits(classes=(8, "3")).load()
    assert subset.classes[subset.labels].tolist() == [label for label in expected.target if label in (3, 8)]


@pytest.mark.parametrize("shape", ["moons", "rings", "xor", "blobs", "wave", "wide"])
@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_generated_labels_follow_the_true_probability(shape, shift):
    source = Generated(shape, rows=4000, shift=shift)
    data = source.load()
    truth = source.true_probabilities(data.rows)
    assert (truth.argmax(axis=1) != data.labels).mean() == pytest.approx(
        source.bayes_error(data.rows), abs=0.02
    )
    np.testing.assert_allclose(data.targets().mean(axis=0), truth.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(
        data.rows["x0"] - shift, Generated(shape, rows=4000).load().rows["x0"], atol=1e-12
    )


def test_the_bayes_error_of_xor_has_a_closed_form():
    from scipy.special import ndtr

    crossing = ndtr(-1 / 0.6)
    assert Generated("xor").bayes_error() == pytest.approx(2 * crossing * (1 - crossing), abs=0.002)


@pytest.mark.parametrize("names", [("X_{}", "y_{}"), ("x_{}", "y_{}"), ("{}_images", "{}_labels")])
def test_npz_keeps_an_official_split(names, tmp_path):
    parts = {"train": slice(8), "test": slice(8, None)}
    arrays = {
        n.format(s): a[parts[s]] for s in parts for n, a in zip(names, (IMAGES, LABELS[:, None]), strict=True)
    }
    np.savez(tmp_path / "a.npz", **arrays)
    data = Npz(tmp_path / "a.npz").load()
    np.testing.assert_array_equal(data.rows.images(), IMAGES)
    assert data.labels.tolist() == LABELS.tolist() and data.official_test.tolist() == [False] * 8 + [True] * 4


def test_npz_with_colour_other_names_and_missing_labels(tmp_path):
    np.savez(
        tmp_path / "a.npz", a=IMAGES[..., None].repeat(3, axis=3), b=np.where(LABELS < 2, LABELS, np.nan)
    )
    data = Npz(tmp_path / "a.npz", rows="a", labels="b").load()
    np.testing.assert_array_equal(data.rows.images(), IMAGES[LABELS < 2])
    assert (list(map(str, data.classes)), len(data.unlabelled)) == (["0", "1"], 4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES}, "Set `rows` and `labels`"),
        ({"X": IMAGES}, "no labels"),
        ({"X": IMAGES, "y": LABELS[:5]}, "one label each"),
        ({"X": IMAGES, "y": np.full(12, np.inf)}, "infinite labels"),
        ({"X": IMAGES, "y": LABELS.astype(object)}, "Cannot read"),
        ({"X": np.zeros((2, 600, 600), np.uint8), "y": LABELS[:2]}, "Too many pixels"),
    ],
)
def test_invalid_npz_is_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(LusiError, match=message):
        Npz(tmp_path / "a.npz").load()


def test_continuous_labels_are_regression_targets(tmp_path):
    np.savez(path := tmp_path / "a.npz", X=IMAGES, y=(values := np.linspace(0, 1, 12)))
    data = Npz(path).load()
    assert not data.has_classes and data.labels.tolist() == values.tolist()
    assert len(Npz(path, label_kind="category").load().classes) == 12
    np.savez(path, X=IMAGES, y=LABELS)
    assert Npz(path).load().has_classes and not Npz(path, label_kind="number").load().has_classes


def test_an_npz_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", X=np.zeros((1000, 100)), y=np.arange(1000) % 2)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10_000)
    with pytest.raises(LusiError, match="unpacks to more"):
        Npz(tmp_path / "a.npz").load()


def encode_idx(array, shape=None):
    return gzip.compress(
        struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *(shape or array.shape)) + array.tobytes()
    )


def test_idx_finds_its_labels(write_file):
    path = write_file(encode_idx(IMAGES), "train-images-idx3-ubyte.gz")
    write_file(encode_idx(LABELS), "train-labels-idx1-ubyte.gz")
    data = Idx(path, test=path).load()
    np.testing.assert_array_equal(data.take(data.official_test).rows.images(), IMAGES)
    assert data.labels.tolist() == LABELS.tolist() * 2
    for shape, message in (
        ((13, 4, 6), "damaged"),
        ((2**32 - 1, 99, 99), "limit"),
        ((1, 999, 999), "pixels"),
    ):
        with pytest.raises(LusiError, match=message):
            Idx(write_file(encode_idx(IMAGES, shape), "other.idx.gz")).load()


def save_images(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / label / f"{index:02}.png")


def test_one_directory_per_class(tmp_path):
    save_images(tmp_path, IMAGES, ["007"] * 5 + ["cat/old"] * 5 + [".hidden", ""])
    (tmp_path / "cat" / "Thumbs.db").write_text("not an image")
    data = ImageDirectory(tmp_path).load()
    np.testing.assert_array_equal(data.rows.images(), IMAGES[:10])
    assert (data.classes.tolist(), len(data.unlabelled)) == (["007", "cat"], 1)


def test_train_and_test_directories_are_the_official_split(tmp_path):
    save_images(tmp_path, IMAGES[:6], ["train/a", "train/a", "train/b", "train/b", "test/a", "test/b"])
    data = ImageDirectory(tmp_path).load()
    np.testing.assert_array_equal(data.take(data.official_test).rows.images(), IMAGES[4:6])


def test_images_of_other_sizes_and_depths(tmp_path):
    rgba = np.zeros((8, 12, 4), np.uint8)
    rgba[:, :6, 3] = 255
    save_images(tmp_path, [IMAGES[0].astype(np.uint16) * 257, rgba], "ab")
    with pytest.raises(LusiError, match="Set `size`"):
        ImageDirectory(tmp_path).load()
    deep, transparent = ImageDirectory(tmp_path, size=(4, 6)).load().rows.images()
    np.testing.assert_allclose(deep, IMAGES[0], atol=1e-4)
    assert transparent[0, [0, -1]].tolist() == [0, 255]
    with pytest.raises(LusiError, match="past the limit"):
        ImageDirectory(tmp_path, size=(600, 600)).load()
    (tmp_path / "a" / "bad.png").write_text("not an image")
    with pytest.raises(LusiError, match=r"bad.png"):
        ImageDirectory(tmp_path, size=(4, 6)).load()


def test_an_image_model_predicts_directories_arrays_and_single_files(tmp_path, run_cli):
    save_images(tmp_path / "pictures", IMAGES, ["a"] * 6 + ["b"] * 6)
    np.savez("same.npz", X=IMAGES)
    np.savez("turned.npz", X=IMAGES.transpose(0, 2, 1))
    run_cli("fit", "pictures", "-o", "m.lusi", "--classifier", "classifier.logistic")
    directory, arrays = (
        run_cli("predict", "m.lusi", data).out.splitlines() for data in ("pictures", "same.npz")
    )
    assert [line.rpartition(",")[0] for line in directory] == arrays and directory[1].endswith(",a/00.png")
    assert run_cli("predict", "m.lusi", "pictures/b/07.png").out.splitlines()[1].endswith(",07.png")
    assert "takes images of 4 × 6" in run_cli("predict", "m.lusi", "turned.npz", expected_status=2).err


def test_fit_keeps_the_official_test_rows_out(run_cli):
    np.savez("a.npz", X_train=IMAGES, y_train=LABELS, X_test=IMAGES[:2], y_test=[9, 9])
    fit = ("fit", "a.npz", "-o", "m.lusi", "--classifier", "classifier.logistic")
    assert "On the 2 test rows: error 100.00%" in run_cli(*fit).out
    assert read_model("m.lusi").classes.tolist() == [0, 1, 2]
    run_cli(*fit, "--all-rows")
    assert read_model("m.lusi").classes.tolist() == [0, 1, 2, 9]


def test_linked_directories_are_read_and_other_files_are_counted(tmp_path):
    save_images(tmp_path / "set", IMAGES[:3], ["train/a", "test/a", "test/b"])
    save_images(tmp_path, IMAGES[3:4], ["elsewhere"])
    Image.fromarray(IMAGES[4]).save(tmp_path / "elsewhere" / "photo.jfif", "JPEG")
    (tmp_path / "elsewhere" / "photo.heic").touch()
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "set")
    (tmp_path / "set" / "train" / "b").symlink_to(tmp_path / "elsewhere")
    data = ImageDirectory(tmp_path / "set").load()
    assert data.labels.tolist() == [0, 1, 1, 0, 1]
    assert "Skipped files that are not read as images: .heic (1)." in data.notes


@pytest.mark.parametrize(
    ("third", "tested", "note"), [("test", 3, "trained on too"), ("extra", 2, "the test set")]
)
def test_validation_images_are_the_test_set_unless_there_is_one(third, tested, note, tmp_path):
    save_images(tmp_path, IMAGES[:4], ["train/a", "train/b", "val/a", f"{third}/b"])
    data = ImageDirectory(tmp_path).load()
    np.testing.assert_array_equal(data.take(data.official_test).rows.images(), IMAGES[[tested]])
    assert data.classes.tolist() == ["a", "b"] and f"The images in val/ are {note}." in data.notes


@pytest.mark.parametrize(
    ("dtype", "scale", "suffix", "unit"),
    [("u2", 4, "png", 257), ("u2", 16, "tif", 257), ("i4", 1000, "tif", 257), ("f4", 1 / 255, "tif", 1)],
)
def test_high_bit_depth_is_preserved(dtype, scale, suffix, unit, tmp_path):
    deep = (IMAGES[:2].astype(float) * scale).astype(dtype)
    for image, label in zip(deep, "ab", strict=True):
        (tmp_path / label).mkdir()
        Image.fromarray(image).save(tmp_path / label / f"image.{suffix}")
    np.testing.assert_allclose(ImageDirectory(tmp_path).load().rows.images() * unit, deep, rtol=1e-6)


COLOURS = np.stack([IMAGES, IMAGES[::-1], 255 - IMAGES], axis=3)


def test_images_keep_their_colour_if_they_have_any(tmp_path):
    save_images(tmp_path / "colour", [*COLOURS[:2], IMAGES[2]], "abb")
    expected = [*COLOURS[:2], IMAGES[2, ..., None].repeat(3, axis=2)]
    np.testing.assert_array_equal(ImageDirectory(tmp_path / "colour").load().rows.pixels(), expected)
    save_images(tmp_path / "grey", IMAGES[:2, ..., None].repeat(3, axis=3), "ab")
    np.testing.assert_array_equal(ImageDirectory(tmp_path / "grey").load().rows.pixels(), IMAGES[:2])
    np.savez(tmp_path / "a.npz", X=COLOURS, y=LABELS)
    np.testing.assert_array_equal(Npz(tmp_path / "a.npz").load().rows.pixels(), COLOURS)


@pytest.mark.parametrize("trained", [IMAGES, COLOURS], ids=["grey", "colour"])
def test_a_model_takes_images_with_other_channels(trained, tmp_path, run_cli):
    np.savez("fit.npz", X=trained, y=LABELS)
    run_cli("fit", "fit.npz", "-o", "m.lusi", "--classifier", "classifier.logistic")
    model, grey = read_model("m.lusi"), np.array([Image.fromarray(image).convert("L") for image in COLOURS])
    for name, images in (("colour", COLOURS), ("grey", grey)):
        seen = grey if trained.ndim == 3 else np.broadcast_to(images.reshape(12, 4, 6, -1), COLOURS.shape)
        save_images(tmp_path / name, images, [""] * 12)
        np.savez(f"{name}.npz", X=images)
        for data in (name, f"{name}.npz"):
            run_cli("predict", "m.lusi", data, "-o", "out.csv")
            actual = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
            np.testing.assert_allclose(actual, model.probabilities(Rows.from_images(seen)), atol=1e-4)
