"""Tests of `transform.embed` with tiny, randomly initialised models. Nothing is downloaded."""

import json
import shutil
import zipfile

import attrs
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from text_samples import generate_comments, generate_vocabulary, sample_comments

from lusi_engine import Dataset, LUSIClassifier, LusiError, LUSIRegressor, Rows, load_model, run_pipeline
from lusi_engine.cache.disk import CacheDirectory
from lusi_engine.cli import main
from lusi_engine.storage.objects import get_field_values, rebuild_object
from lusi_engine.testing import check_component, sample_images, sample_table
from lusi_plugins.embeddings import embed, encoders, pretrained
from lusi_plugins.embeddings.embed import Embed

TINY_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TINY_VISION_CONFIG = {"image_size": 16, "patch_size": 8, **TINY_CONFIG}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *generate_vocabulary()]
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("sentence_transformers")
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def models_directory(transformers, tmp_path_factory):
    """A directory with a BERT in `texts`, and a ViT without a pooler in `images`."""
    directory = tmp_path_factory.mktemp("models")
    text_model = transformers.BertModel(transformers.BertConfig(vocab_size=len(TOKENS), **TINY_CONFIG))
    save_text_model(text_model, directory / "texts", model_max_length=64)
    image_model = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VISION_CONFIG))
    save_image_model(image_model, directory / "images")
    return directory


@pytest.fixture(autouse=True)
def reset_process_state(tmp_path, monkeypatch):
    """A function that simulates a new process, and with `cache_name` another machine."""

    def reset_state(cache_name=None):
        for function in (embed._get_embedding_cache, encoders.load_text_encoder, encoders.load_image_encoder):
            function.cache_clear()
        pretrained._hub_models.clear()
        pretrained._directories_by_revision.clear()
        if cache_name:
            monkeypatch.setenv("LUSI_CACHE_DIR", str(tmp_path / cache_name))

    reset_state("cache")
    return reset_state


@pytest.fixture
def encoded_texts(monkeypatch):
    """The texts that were passed to an encoder."""
    texts = []

    def load_recording_encoder(*arguments):
        return lambda batch: texts.extend(batch) or encoders.load_text_encoder(*arguments)(batch)

    monkeypatch.setattr(embed, "load_text_encoder", load_recording_encoder)
    return texts


@pytest.fixture
def hub_downloads(models_directory, tmp_path, monkeypatch):
    """The names requested from a mock hub that has acme/tiny. Offline lookups use the real client."""
    import huggingface_hub

    snapshot_download, names = huggingface_hub.snapshot_download, []

    def download_from_mock_hub(name, **options):
        if options.get("local_files_only"):
            return snapshot_download(name, cache_dir=tmp_path / "hub", **options)
        names.append(name)
        if name != "acme/tiny":
            raise OSError("Repository not found")
        return shutil.copytree(models_directory / "texts", get_snapshot_path(tmp_path), dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_from_mock_hub)
    return names


def get_snapshot_path(tmp_path):
    return tmp_path / "hub" / "models--acme--tiny" / "snapshots" / COMMIT


def save_text_model(network, directory, **tokenizer_options):
    from transformers import BertTokenizer

    network.save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    BertTokenizer(vocabulary, **tokenizer_options).save_pretrained(directory)
    return directory


def save_image_model(network, directory):
    network.save_pretrained(directory)
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (directory / "preprocessor_config.json").write_text(json.dumps(config))
    return directory


def make_comment_table(row_count=40):
    texts, labels = generate_comments(row_count)
    return pd.DataFrame({"comment": texts}), labels


def compute_embeddings(transform, data):
    return transform.fit(data).apply(data.rows).values


def remove_saved_field(fitted, name):
    """Return `fitted` as it is loaded from a file that was saved before it had the field `name`."""
    return rebuild_object(
        type(fitted), {field: value for field, value in get_field_values(fitted).items() if field != name}
    )


def read_archive_text(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist())).decode("latin-1")


@pytest.mark.parametrize(
    ("name", "options", "expected_prefix"),
    [
        ("encoder", {}, ""),
        ("encoder", {"device": "torch-cpu"}, ""),
        ("encoder", {"prompt": "topic: "}, "topic: "),
        ("multilingual-e5-base", {}, "query: "),
        ("multilingual-e5-base", {"prompt": ""}, ""),
        ("multilingual-e5-large-instruct", {}, ""),
    ],
)
def test_text_embeddings_match_the_library(models_directory, tmp_path, name, options, expected_prefix):
    from sentence_transformers import SentenceTransformer

    data, directory = sample_comments(), shutil.copytree(models_directory / "texts", tmp_path / name)
    texts = [expected_prefix + text for text in data.rows["comment"]]
    expected = SentenceTransformer(str(directory), device="cpu").encode(texts, normalize_embeddings=True)
    Embed(directory, prompt=generate_vocabulary()[0] + " ").fit(
        data
    )  # Its cached vectors must not be reused.
    np.testing.assert_allclose(compute_embeddings(Embed(directory, **options), data), expected, atol=1e-5)


def test_e5_model_saved_without_a_prompt_gets_no_prefix(models_directory, tmp_path):
    data, directory = sample_comments(), shutil.copytree(models_directory / "texts", tmp_path / "e5-small-v2")
    loaded = remove_saved_field(Embed(directory).fit(data), "prompt")
    expected = compute_embeddings(Embed(directory, prompt=""), data)
    np.testing.assert_allclose(loaded.apply(data.rows).values, expected, atol=1e-5)


def test_transform_passes_the_conformance_checks(models_directory):
    check_component(Embed(models_directory / "texts"), sample_comments())
    check_component(Embed(models_directory / "images"), sample_images(20))


def test_weak_rules_learn_from_the_embeddings(models_directory, tmp_path):
    X, y = make_comment_table()
    rules = [
        {"use": "knowledge.weak_rule", "where": {"comment": {"contains": word}}, "then": label}
        for label, word in enumerate(generate_vocabulary()[:2])
    ]
    model = LUSIClassifier(embed=models_directory / "texts", knowledge=rules).fit(None, None, unlabelled=X)
    embedding_block = model.model_.fitted.predictor.weak_model.end_model.blocks[1]
    assert isinstance(embedding_block.chain.steps[0].transform, Embed)
    model.save(tmp_path / "m.lusi")
    assert load_model(tmp_path / "m.lusi").score(X, y) == 1


def test_text_is_encoded_once_across_members_fits_and_runs(
    models_directory, encoded_texts, reset_process_state
):
    X, y = make_comment_table()
    LUSIClassifier(embed=models_directory / "texts").fit(X, y).predict(X)
    reset_process_state()
    LUSIRegressor(embed=str(models_directory / "texts")).fit(X[:30], 2.5 * y[:30])
    assert sorted(encoded_texts) == sorted(X.comment)
    (entry,) = CacheDirectory.from_environment().list_entries()
    assert entry.read_title() == "Embeddings of texts by texts"
    entry.path.write_bytes(b"corrupt")
    reset_process_state()
    LUSIClassifier(embed=models_directory / "texts").fit(X, y)
    assert len(encoded_texts) == 2 * len(X)


def test_image_embeddings_are_independent_of_pixel_range_and_channels(models_directory, reset_process_state):
    pixels, embeddings = sample_images(12).rows.pixels(), []
    pixels[0, 0, 0] = 255
    for images in (pixels.astype(np.uint8), pixels / 255, np.stack([pixels] * 3, axis=3)):
        data = Dataset.of_values(Rows.from_images(images), np.zeros(12))
        embeddings.append(compute_embeddings(Embed(models_directory / "images"), data))
        reset_process_state(f"cache {len(embeddings)}")  # Reloading reinitialises the missing pooler.
    np.testing.assert_allclose(embeddings[1:], [embeddings[0]] * 2, atol=1e-5)


def test_commands_accept_a_directory_of_photos_of_different_sizes(models_directory, tmp_path):
    for index in range(8):
        colour = ("red", "blue")[index % 2]
        (tmp_path / "photos" / colour).mkdir(parents=True, exist_ok=True)
        photo = Image.new("RGB", (600 + index, 500), colour)
        photo.paste("white", (0, 0, 10 * index, 50))
        photo.save(tmp_path / "photos" / colour / f"{index}.jpg")
    photos, model_path, output_path = (str(tmp_path / name) for name in ("photos", "model.lusi", "out.csv"))
    assert main(["fit", photos, "--embed", str(models_directory / "images"), "-o", model_path]) == 0
    assert main(["predict", model_path, photos, "-o", output_path]) == 0
    output = pd.read_csv(output_path)
    assert [file.split("/")[0] for file in output.file] == list(output.prediction)


def test_model_path_is_relative_to_the_pipeline_file(models_directory, tmp_path, encoded_texts):
    X, y = make_comment_table()
    X.assign(label=y).to_csv(tmp_path / "data.csv", index=False)
    shutil.copytree(models_directory / "texts", tmp_path / "encoder")
    (tmp_path / "run.toml").write_text("""
        [nodes.scores]
        use = "evaluate.compare"
        data = { use = "data.table", path = "data.csv", target = "label" }
        split = { use = "split.kfold", folds = 2 }
        classifiers = [{ use = "classifier.lusi", embed = "encoder" }]
    """)
    assert run_pipeline(tmp_path / "run.toml").tables
    assert sorted(encoded_texts) == sorted(X.comment)


def test_saved_model_stores_no_path_and_requires_unchanged_files(
    models_directory, tmp_path, monkeypatch, reset_process_state
):
    X, y = make_comment_table()
    directory = shutil.copytree(models_directory / "texts", tmp_path / "private" / "encoder")
    model = LUSIClassifier(embed=str(directory), kernel={"use": "kernel.rbf"}).fit(X, y)
    model.save(path := tmp_path / "model.lusi")
    assert "encoder" in read_archive_text(path) and "private" not in read_archive_text(path)
    reset_process_state()
    np.testing.assert_allclose(load_model(path).predict_proba(X), expected := model.predict_proba(X))
    reset_process_state("second cache")
    with pytest.raises(LusiError, match=r"directory 'encoder'.*Set LUSI_EMBED_FOLDER"):
        load_model(path)
    monkeypatch.setenv("LUSI_EMBED_FOLDER", str(directory))
    np.testing.assert_allclose(load_model(path).predict_proba(X), expected, atol=1e-4)
    reset_process_state("third cache")
    (directory / "config.json").write_text((directory / "config.json").read_text().replace("gelu", "relu"))
    with pytest.raises(LusiError, match="unchanged copy"):
        load_model(path)


def test_only_a_fit_downloads_and_the_model_records_the_commit(hub_downloads, tmp_path, reset_process_state):
    X, y = make_comment_table()
    LUSIClassifier().fit(X, y)
    assert hub_downloads == []
    model = LUSIClassifier(embed="acme/tiny", kernel={"use": "kernel.rbf"}).fit(X, y)
    model.save(path := tmp_path / "model.lusi")
    assert f'revision = "{COMMIT}"' in model.to_toml() and COMMIT in read_archive_text(path)
    reset_process_state("second cache")
    np.testing.assert_allclose(load_model(path).predict_proba(X), model.predict_proba(X), atol=1e-4)
    for remove_files in (
        (get_snapshot_path(tmp_path) / "model.safetensors").unlink,
        lambda: shutil.rmtree(tmp_path / "hub"),
    ):
        remove_files()
        reset_process_state("third cache")
        with pytest.raises(LusiError, match=f"Run: hf download acme/tiny --revision {COMMIT}"):
            load_model(path)
    assert hub_downloads == ["acme/tiny"]
    with pytest.raises(LusiError, match=r"no directory 'acme/other'.*Repository not found"):
        LUSIClassifier(embed="acme/other").fit(X, y)


@pytest.mark.parametrize("missing_files", ["*.safetensors", "tokenizer*"])
def test_fit_completes_a_partial_snapshot(models_directory, hub_downloads, tmp_path, missing_files):
    source, data = models_directory / "texts", sample_comments()
    shutil.copytree(source, get_snapshot_path(tmp_path), ignore=shutil.ignore_patterns(missing_files))
    actual = compute_embeddings(Embed("acme/tiny", revision=COMMIT), data)
    np.testing.assert_allclose(actual, compute_embeddings(Embed(source), data), atol=1e-5)


def test_pickled_weights_and_custom_code_are_rejected(models_directory, tmp_path):
    pickled, custom = (shutil.copytree(models_directory / "texts", tmp_path / name) for name in "ab")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    (custom / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    modules = [{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}]
    (custom / "modules.json").write_text(json.dumps(modules))
    for directory, message in {pickled: "safetensors", custom: "must not require custom code"}.items():
        with pytest.raises(LusiError, match=message):
            LUSIClassifier(embed=directory).fit(*make_comment_table())
    assert not (tmp_path / "executed").exists()


def test_missing_tokenizer_files_are_rejected(models_directory, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*", "vocab*")
    directory = shutil.copytree(models_directory / "texts", tmp_path / "model", ignore=ignore)
    with pytest.raises(LusiError, match="only special tokens"):
        Embed(directory).fit(sample_comments())


@pytest.mark.parametrize("modality", ["texts", "images"])
def test_missing_weights_are_rejected(models_directory, tmp_path, modality):
    directory = shutil.copytree(models_directory / modality, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(LusiError, match="is missing 32 of the weights"):
        Embed(directory).fit(sample_comments() if modality == "texts" else sample_images(12))


def test_text_model_without_a_pooler_is_accepted(transformers, tmp_path):
    network = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(TOKENS), **TINY_CONFIG))
    assert Embed(save_text_model(network, tmp_path / "model")).fit(sample_comments()).width == 32


def test_masked_autoencoder_is_deterministic(transformers, tmp_path, reset_process_state):
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_VISION_CONFIG))
    transform, data = Embed(save_image_model(network, tmp_path / "model")), sample_images(12)
    expected = compute_embeddings(transform, data)
    reset_process_state("second cache")
    np.testing.assert_allclose(compute_embeddings(transform, data), expected, atol=1e-5)


def test_non_deterministic_model_is_rejected(transformers, models_directory, monkeypatch):
    import torch

    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, values: values + torch.rand_like(values))
    with pytest.raises(LusiError, match="different embeddings for the same input"):
        Embed(models_directory / "images").fit(sample_images(12))


@pytest.mark.parametrize("family", ["CLIP", "Siglip2"])
def test_multimodal_model_saved_with_its_processor_is_accepted(transformers, tmp_path, family):
    if family == "CLIP":
        vision_config, processor_options = (
            TINY_VISION_CONFIG,
            {"size": {"shortest_edge": 16}, "crop_size": 16},
        )
    else:
        vision_config = {"num_patches": 4, "patch_size": 8, **TINY_CONFIG}
        processor_options = {"max_num_patches": 4, "patch_size": 8}
    text_config = {"vocab_size": 8, **TINY_CONFIG}
    config = getattr(transformers, f"{family}Config")(vision_config=vision_config, text_config=text_config)
    getattr(transformers, f"{family}Model")(config).save_pretrained(directory := tmp_path / "model")
    image_processor = getattr(transformers, f"{family}ImageProcessorPil")(**processor_options)
    processor = getattr(transformers, f"{family}Processor")(image_processor, transformers.CLIPTokenizer())
    processor.save_pretrained(directory)
    assert Embed(directory).fit(sample_images(12)).width == 32


def test_feature_map_is_averaged_unless_the_model_was_saved_without_pooling(transformers, tmp_path):
    stage_options = {"depths": [1], "sr_ratios": [1], "patch_sizes": [3], "strides": [4], "mlp_ratios": [1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, hidden_sizes=[6], num_attention_heads=[1], **stage_options
    )
    data = sample_images(12)
    fitted = Embed(save_image_model(transformers.SegformerModel(config), tmp_path / "model")).fit(data)
    loaded = attrs.evolve(remove_saved_field(fitted, "pool_feature_map"), width=16)
    first_channel = loaded.compute_vectors(data.rows)
    assert (fitted.width, first_channel.shape[1]) == (6, 16)
    np.testing.assert_allclose(fitted.compute_vectors(data.rows)[:, 0], first_channel.mean(axis=1), atol=1e-5)


def test_tokenizer_without_a_padding_token_pads_batches(transformers, tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=len(TOKENS))
    directory = save_text_model(transformers.GPT2Model(config), tmp_path / "model", pad_token=None)
    encode_texts = encoders.load_text_encoder(pretrained.resolve_model(directory), "cpu", None)
    texts = [generate_vocabulary()[0], " ".join(generate_vocabulary()[:9])]
    np.testing.assert_allclose(encode_texts(texts)[0], encode_texts(texts[:1])[0], atol=1e-5)


def test_long_text_is_truncated_to_the_usable_positions(transformers, tmp_path):
    config = transformers.RobertaConfig(vocab_size=len(TOKENS), max_position_embeddings=22, **TINY_CONFIG)
    fitted = Embed(save_text_model(transformers.RobertaModel(config), tmp_path / "model")).fit(
        sample_comments()
    )
    # 22 positions, less an offset of 2 and 2 special tokens, leave 18 words.
    texts = [" ".join(generate_vocabulary()[:word_count]) for word_count in (17, 18, 40)]
    encode_texts = encoders.load_text_encoder(fitted.model, "cpu", None)
    shorter, longest_complete, truncated = encode_texts(texts)
    np.testing.assert_allclose(truncated, longest_complete, atol=1e-5)
    assert not np.allclose(shorter, longest_complete, atol=1e-3)


def test_failed_forward_pass_raises_a_lusi_error(transformers, tmp_path):
    network = transformers.BertModel(transformers.BertConfig(vocab_size=6, **TINY_CONFIG))
    with pytest.raises(LusiError, match="The forward pass of model failed"):
        Embed(save_text_model(network, tmp_path / "model")).fit(sample_comments())


def test_unavailable_device_fails_a_fit_but_not_a_prediction(models_directory, reset_process_state):
    data = sample_comments()
    with pytest.raises(LusiError, match="cannot use the device 'cuda:99'"):
        Embed(models_directory / "texts", device="cuda:99").fit(data)
    fitted = Embed(models_directory / "texts").fit(data)
    expected = fitted.apply(data.rows).values
    CacheDirectory.from_environment().clear()
    reset_process_state()
    np.testing.assert_allclose(attrs.evolve(fitted, device="cuda:99").apply(data.rows).values, expected)


def test_model_that_does_not_match_the_data_is_rejected(models_directory):
    table, images, texts = sample_table(), sample_images(12), make_comment_table()
    text_model = models_directory / "texts"
    for parameters, data, message in [
        ({"embed": models_directory / "images"}, texts, "is an image model"),
        ({"embed": text_model, "images": (8, 10)}, (images.rows.values, images.labels), "are images"),
        ({"embed": text_model}, (table.rows.values, table.labels), "needs images or a column of free"),
        ({"embed": models_directory}, texts, "contains no pretrained model"),
        ({"embed": "./no/such/directory"}, texts, "neither a directory nor"),
    ]:
        with pytest.raises(LusiError, match=message):
            LUSIClassifier(**parameters).fit(*data)
    with pytest.raises(LusiError, match="`prompt` applies only to texts"):
        Embed(models_directory / "images", prompt="query: ").fit(images)


def test_error_names_the_extra_if_a_package_is_missing(monkeypatch):
    monkeypatch.setattr(pretrained, "_REQUIRED_PACKAGES", ("no_such_package",))
    with pytest.raises(LusiError, match=r"lusi-engine\[embed\]"):
        LUSIClassifier(embed="acme/tiny").fit(*make_comment_table())
