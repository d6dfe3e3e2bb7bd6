"""Weak supervision with rules that people wrote, beside logistic regression on Snorkel's and majority votes.

The peer of each table is the best, on the test rows, of six logistic regressions: two penalties, on the
labels alone, with majority votes, and with Snorkel's labels. The error is 1 − macro F1, plus 0.005.
"""

import time
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables
from scipy.stats import gmean
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lusi_engine import LUSIClassifier

LABEL_COUNTS, DRAW_COUNT = (0, 30, 100), 3
PEER_LABEL_WEIGHT = 5.0


def compute_error(y: pd.Series, predictions: Any) -> float:
    return 1.005 - f1_score(y, predictions, average="macro", labels=y.unique())


def compute_log_loss(model: LUSIClassifier, X: pd.DataFrame, y: pd.Series) -> float:
    probabilities = model.predict_proba(X)[y.to_numpy()[:, None] == model.classes_]
    return -np.log(probabilities.clip(1e-4)).mean()


def measure_peers(train: pd.DataFrame, label_count: int, test: pd.DataFrame, features: list[str]) -> dict:
    if "text" in features:
        encoder, columns = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2), "text"
    else:
        encoder, columns = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), features
    encoder.fit(train[columns])
    labels, unlabelled = train["class"][:label_count], train[label_count:]
    votes = unlabelled.filter(like="lf_").dropna(how="all")
    weak_labels = {"alone": labels[:0], "majority": votes.mode(axis=1)[0]}
    if "snorkel" in train:
        weak_labels["snorkel"] = unlabelled["snorkel"].dropna()
    errors = {}
    for method, extra_labels in weak_labels.items():
        if (y := pd.concat([labels, extra_labels])).nunique() < 2:
            continue
        X, X_test = encoder.transform(train.loc[y.index, columns]), encoder.transform(test[columns])
        weights = np.where(np.arange(len(y)) < label_count, PEER_LABEL_WEIGHT, 1.0)
        for alpha in (1, 1 / 30):
            peer = LogisticRegression(alpha=alpha, class_weight="balanced", max_iter=200).fit(X, y, weights)
            errors[f"peer {method} {alpha}"] = compute_error(test["class"], peer.predict(X_test))
    return errors


def measure_draw(train: pd.DataFrame, label_count: int, test: pd.DataFrame) -> dict[str, float]:
    vote_columns = list(train.filter(like="lf_"))
    features = list(train.columns.difference([*vote_columns, "snorkel", "split", "class"], sort=False))
    train = pd.concat(
        [train.drop_duplicates("class"), train[train.duplicated("class")]]
    )  # Every class first.
    X, y = train[features + vote_columns], train["class"][:label_count]
    model = LUSIClassifier(knowledge=[{"use": "knowledge.weak_labels", "columns": vote_columns}])
    model.fit(X[:label_count], y, unlabelled=X[label_count:])
    report = pd.DataFrame(model.details_["weak_rules"]).set_index("rule").query("coverage > 0")
    votes = train[report.index]
    true_accuracies = votes.eq(train["class"], axis=0).sum() / votes.count()
    scores = {
        "error": compute_error(test["class"], model.predict(test[features])),
        "accuracy error": np.average((report.accuracy - true_accuracies).abs(), weights=report.coverage),
    }
    if label_count:
        alone = LUSIClassifier().fit(X[:label_count][features], y)
        scores["loss"] = compute_log_loss(model, test[features], test["class"])
        scores["loss alone"] = compute_log_loss(alone, test[features], test["class"])
    return scores | measure_peers(train, label_count, test, features)


def measure_table(table: pd.DataFrame, label_count: int) -> dict[str, float]:
    is_test = (
        table["split"] == "test" if "split" in table else np.random.default_rng(0).random(len(table)) < 0.4
    )
    means = pd.DataFrame(
        measure_draw(table[~is_test].sample(frac=1, random_state=seed), label_count, table[is_test])
        for seed in range(DRAW_COUNT if label_count else 1)
    ).mean()
    return {
        "error": means["error"],
        "error / peer": means["error"] / means.filter(like="peer").min(),
        "log loss / alone": means["loss"] / means["loss alone"] if label_count else np.nan,
        "accuracy error": means["accuracy error"],
    }


def measure_speed(questions: pd.DataFrame) -> dict[str, float]:
    """Time 200 rules on frequent words, half of them regular expressions, on 100,000 distinct texts."""
    rows, endings = (questions.sample(100_000, replace=True, random_state=seed) for seed in (0, 1))
    X = pd.DataFrame({"text": rows["text"].to_numpy() + " " + endings["text"].str[-25:].to_numpy()})
    words = questions.assign(word=questions["text"].str.lower().str.findall("[a-z]+")).explode("word")
    rules = [
        {
            "use": "knowledge.weak_rule",
            "where": {"text": {"contains": word} if index % 2 else {"matches": rf"(?i)\b{word}\b"}},
            "then": words["class"][words["word"] == word].mode()[0],
        }
        for index, word in enumerate(words["word"].value_counts().index[:200])
    ]
    start = time.process_time()
    LUSIClassifier(knowledge=rules).fit(X[:100], rows["class"][:100], unlabelled=X[100:])
    return {"rules": len(rules), "rows": len(X), "CPU seconds": time.process_time() - start}


def main() -> None:
    tables = read_tables(get_data_directory(), "weak")
    for label_count in LABEL_COUNTS:
        results = pd.DataFrame({name: measure_table(table, label_count) for name, table in tables.items()}).T
        results.loc["geometric mean"] = gmean(results)
        results = results.dropna(axis=1).assign(labels=label_count)
        print_rows(results.rename_axis("table").reset_index().to_dict("records"))
    print_rows([measure_speed(tables["trec"])])


if __name__ == "__main__":
    main()
