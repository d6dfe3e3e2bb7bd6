"""The HTML report on a fitted model."""

import base64
import html
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve

from lusi_engine import LUSIClassifier, LusiError, load_model
from lusi_engine.cli import main
from lusi_engine.inspection import importance
from lusi_engine.report import charts
from lusi_engine.report.curves import ThresholdCurve
from lusi_engine.report.evaluation import EvaluationSet

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 0.1}
MARKUP = '<b id="injected">$\\x$ & 数</b>'


@pytest.fixture
def without_charts(monkeypatch):
    """Skip plotting, which takes most of a report's time."""
    monkeypatch.setattr(charts, "render_svg_uri", lambda figure_data: "")


def read_report_text(path):
    """Return the text of the page and of its SVG charts."""
    page = path.read_text(encoding="utf-8")
    svg_images = [base64.b64decode(code).decode() for code in re.findall(r"svg\+xml;base64,([^\"]+)", page)]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", " ".join([page, *svg_images]))).split())


def test_fit_writes_a_page_about_the_saved_model_and_its_left_out_rows(make_customers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = make_customers(200)
    X = X.assign(plan=X.plan.replace("basic", MARKUP).mask(X.index == 7, "just-one-row"))
    X.rename(columns={"spend": MARKUP}).assign(fate=y).to_csv("rows.csv", index=False)
    assert not main(["fit", "rows.csv", "-o", "model.lusi", "--report", "page.html", "--left-out", "out.csv"])
    text, model, table = (
        read_report_text(tmp_path / "page.html"),
        load_model("model.lusi"),
        pd.read_csv("out.csv"),
    )
    details = model.details_
    assert f"Log loss {details['loo_log_loss']:.3f} {details['baseline_log_loss']:.3f}" in text
    assert f"right for {1 - details['loo_error']:.1%}" in text
    assert f"Average precision {details['loo_average_precision']:.3f}" in text
    for part in (
        "ROC",
        "Precision against recall",
        "“leaves” would cost",
        "“leaves” be trusted",
        "customer_id not used",
    ):
        assert part in text
    assert (
        f"relies most on “{MARKUP}” and “plan”" in text
        and "<b id" not in (tmp_path / "page.html").read_text()
    )
    assert list(table.customer_id) == list(X.customer_id)
    assert (table.true != table.prediction).mean() == pytest.approx(details["loo_error"])
    assert table.customer_id[table.p_leaves.where(table.true == "leaves", table.p_stays).idxmin()] in text
    assert "just-one-row" not in text and not any(str(value)[:7] in text for value in X.spend)
    assert model.importances().name == "rise in log loss"


def test_row_values_appear_only_with_show_values(fitted_regressor, tmp_path, without_charts):
    model, X, y = fitted_regressor
    table = model.left_out()
    worst = (table.true - table.prediction).abs().idxmax()
    for show_values in (False, True):
        model.report(tmp_path / "page.html", show_values=show_values)
        text = read_report_text(tmp_path / "page.html")
        assert X.customer_id[worst] in text and "Predictions against the truth" in text
        assert (str(X.spend[worst]) in text) == (f"{y[worst]:,.0f}" in text) == show_values
    assert f"off by {model.details_['loo_mae']:.3g} on average" in text


def test_knowledge_is_credited_and_rows_count_as_in_the_population(make_customers, tmp_path, without_charts):
    X, y, _ = make_customers(150)
    rate = {"use": "knowledge.rate", "rates": {"leaves": 0.03, "stays": 0.97}}
    model = LUSIClassifier(**FAST_PARAMETERS, knowledge=[rate], costs={"leaves": 10}).fit(X, y)
    model.report(tmp_path / "page.html")
    text = read_report_text(tmp_path / "page.html")
    assert "due to the outside information" in text and model.details_["knowledge"][0]["quantity"] in text
    assert "3.0% of all rows" in text and "some mistakes are worse" in text
    assert f"Recall {model.details_['loo_recall']:.1%}" in text
    assert model.details_["knowledge"][0]["quantity"] in html.unescape(model._repr_html_())


def test_a_loaded_model_has_curves_only_with_test_data(
    fitted_classifier, make_customers, tmp_path, without_charts
):
    fitted_classifier[0].save(tmp_path / "model.lusi")
    model, (X, y, _) = load_model(tmp_path / "model.lusi"), make_customers(100, seed=3)
    model.report(tmp_path / "page.html")
    text = read_report_text(tmp_path / "page.html")
    assert model.details_["summary"][-1] in html.unescape(model._repr_html_())
    assert "ROC" not in text and "The effect of spend" in text and model.details_["summary"][0] in text
    model.report(tmp_path / "page.html", X, y)
    text = read_report_text(tmp_path / "page.html")
    assert "ROC" in text and f"right for {model.score(X, y):.1%}" in text


def test_a_useless_image_model_is_flagged_and_images_need_show_values(tmp_path, without_charts):
    images, labels = np.random.default_rng(0).random((60, 16)), np.arange(60) % 3
    model = LUSIClassifier(**FAST_PARAMETERS, transforms=[], images=(4, 4)).fit(images, labels)
    for show_values in (False, True):
        model.report(tmp_path / "page.html", show_values=show_values)
        assert ("image/png" in (tmp_path / "page.html").read_text()) == show_values
    for part in ("learned little or nothing", "Class by class", "reads pixels", "grey image of 4 × 4"):
        assert part in read_report_text(tmp_path / "page.html")


def test_the_threshold_curve_matches_scikit_learn(fitted_classifier):
    model, _, y = fitted_classifier
    curve = ThresholdCurve.from_evaluation(EvaluationSet.from_explainer(model._explainer, None), 0)
    probabilities, leaves = model.left_out().p_leaves, y == "leaves"
    false_positive_rates, recalls, _ = roc_curve(leaves, probabilities, drop_intermediate=False)
    np.testing.assert_allclose(curve.recalls, recalls)
    np.testing.assert_allclose(curve.false_positives, false_positive_rates * (1 - leaves.mean()))
    flagged = probabilities > 1 / 8
    assert curve.compute_costs(np.array([7.0])) == pytest.approx(
        7 * (leaves & ~flagged).mean() + (flagged & ~leaves).mean()
    )


def test_a_notebook_shows_the_score_as_text(make_customers):
    X, y, _ = make_customers(60)
    model = LUSIClassifier(**FAST_PARAMETERS)
    assert "It predicts" not in model._repr_mimebundle_()["text/html"]
    summary = model.fit(X, y.replace("stays", MARKUP))._repr_mimebundle_()["text/html"]
    assert model.details_["summary"][-1] in html.unescape(summary) and "<b id" not in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--report", "rows.csv"], "is an input"),
        (["--report", "page.pdf"], "name it page.html"),
        (["--left-out", "out.xlsx"], "the output is .csv"),
        (["--left-out", "model.lusi"], "a file each"),
        (["--show-values"], "needs --report"),
    ],
)
def test_invalid_outputs_are_rejected_before_the_fit(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("a,b\n1,x\n2,y\n")
    assert main(["fit", "rows.csv", "-o", "model.lusi", *options])
    assert message in capsys.readouterr().err and not (tmp_path / "model.lusi").exists()


def test_a_report_path_must_be_html(fitted_classifier, tmp_path):
    with pytest.raises(LusiError, match="web page"):
        fitted_classifier[0].report(tmp_path / "rows.csv")


def test_rows_are_named_by_one_identifier_and_not_by_a_persons_name(make_customers, tmp_path, without_charts):
    X, y, _ = make_customers(100)
    X.insert(0, "contact", [f"person{number}@example.org" for number in range(100)])
    LUSIClassifier(**FAST_PARAMETERS, kinds={"contact": "identifier"}).fit(X, y).report(
        tmp_path / "page.html"
    )
    assert "C0-000" in (text := read_report_text(tmp_path / "page.html")) and "example.org" not in text


def test_one_error_in_thousands_is_not_rounded_to_zero(tmp_path, without_charts):
    X = np.repeat([[0.0], [1.0], [2.0]], [3000, 1980, 20], axis=0)
    y = np.array(["a", "b", "c"])[X[:, 0].astype(int)]
    model = LUSIClassifier(**FAST_PARAMETERS).fit(np.vstack([X[::20], [[9.0]]]), [*y[::20], "d"])
    model.report(tmp_path / "page.html", X, ["d", *y[1:]])
    text = read_report_text(tmp_path / "page.html")
    assert "right for 99.98%" in text and "probability of “c” be trusted" in text


@pytest.mark.parametrize(
    ("parameters", "rule"),
    [
        (
            {"costs": {"stays": 4}},
            "probability of 20%. Missing a row of “stays” costs 4, and a false alarm costs 1.",
        ),
        ({"positive": "stays", "min_recall": 0.95}, "chosen for a recall of at least 95%"),
    ],
)
def test_the_summary_leads_with_the_class_of_interest(
    make_customers, tmp_path, without_charts, parameters, rule
):
    X, y, _ = make_customers(100)
    model = LUSIClassifier(**FAST_PARAMETERS, **parameters).fit(X, y)
    model.report(tmp_path / "page.html")
    text, (low, high) = read_report_text(tmp_path / "page.html"), model.details_["loo_error_interval"]
    assert re.search("“(stays|leaves)”", text[text.index("It finds") :])[1] == "stays" and rule in text
    assert f"(95% interval {1 - high:.1%} to {1 - low:.1%})" in text
    assert "What mistakes about “stays” would cost" in text


def test_many_classes_get_the_most_confused_pairs(tmp_path, without_charts):
    labels = np.arange(120) % 12
    X = np.eye(12)[labels] + np.random.default_rng(0).normal(0, 0.01, (120, 12))
    names = np.array([f"class {chr(97 + label)}" for label in range(12)])
    model, test_labels = LUSIClassifier(**FAST_PARAMETERS).fit(X, names[labels]), labels.copy()
    test_labels[[0, 12, 24, 36, 2]] = [1, 1, 1, 1, 3]
    model.report(tmp_path / "page.html", X, names[test_labels])
    text = read_report_text(tmp_path / "page.html")
    assert "class b class a 4 29% class d class c 1 9%" in text
    assert "class a (4 rows)" in text and "(1 rows)" not in text


def test_the_report_of_a_compact_model_has_the_score_of_its_fit(
    make_customers, tmp_path, monkeypatch, without_charts
):
    monkeypatch.setattr("lusi_plugins.distillation.training._SYNTHETIC_ROW_FACTOR", 30)
    monkeypatch.setattr("lusi_plugins.distillation.training._MIN_STEPS", 40)
    X, y, _ = make_customers(50)
    model = LUSIClassifier(**FAST_PARAMETERS, compact=True).fit(X[["spend"]], y)
    # Avoid the refits behind the importances, which would each distil again.
    monkeypatch.setattr(importance, "compute_out_of_fold_importances", importance.compute_test_importances)
    model.report(tmp_path / "page.html")
    assert f"Log loss {model.details_['loo_log_loss']:.3f}" in read_report_text(tmp_path / "page.html")
    assert pickle.loads(pickle.dumps(model)).model_.fitted.get_out_of_fold_predictions() is None


def test_a_run_report_has_the_winners_figures_and_links_to_its_files(tmp_path, without_charts):
    (tmp_path / "study.toml").write_text(
        """
        nodes.loser = { use = "classifier.lusi", kernel = { use = "kernel.linear" }, gamma = 1 }
        nodes.winner = { use = "classifier.lusi", kernel = { use = "kernel.rbf", delta = 1 }, gamma = 0.1 }
        [nodes.comparison]
        use = "evaluate.compare"
        data = { use = "data.generated", shape = "rings", rows = 100 }
        split = { use = "split.holdout" }
        classifiers = ["loser", "winner"]
        """
    )
    assert not main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out"), "--no-cache"])
    page = tmp_path / "out" / "report.html"
    assert "Confusion matrix of winner" in read_report_text(page)
    links = re.findall(r'href="([^#"]+)"', page.read_text(encoding="utf-8"))
    assert "models/winner.lusi" in links and all((page.parent / link).is_file() for link in links)
