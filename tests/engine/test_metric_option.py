"""`--metric` in `lusi fit` and `lusi predict`."""

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from lusi_engine.cli import main


def test_fit_and_predict_print_the_requested_metric(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    table = pd.DataFrame({"x": x, "outcome": np.where(x + noise > 0.5, "ill", "well")})
    table.to_csv("rows.csv", index=False)
    fit = ["fit", "rows.csv", "-o", "model.lusi", "--with", 'kernel={use="kernel.linear"}']
    predict = ["predict", "model.lusi", "rows.csv", "-o", "out.csv"]
    for command in ([*fit, "--left-out", "out.csv"], predict):
        assert not main([*command, "--metric", "f1", "--metric", '{ use = "metric.brier" }'])
        expected = f1_score(table.outcome, pd.read_csv("out.csv").prediction, pos_label="ill")
        assert f"{expected:.4f}" in capsys.readouterr().out
        for name, message in (("rmse", "does not apply to classification"), ("acu", "auc")):
            assert main([*command, "--metric", name]) == 2
            assert message in capsys.readouterr().err
