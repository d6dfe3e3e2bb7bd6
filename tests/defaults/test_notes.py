"""The topics of a fit's notes."""

import numpy as np
import pandas as pd

from lusi_engine import LUSIClassifier, load_model


def test_topics_do_not_depend_on_the_wording_and_survive_saving(tmp_path):
    random = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = pd.DataFrame({"knowledge": y + random.random(60) / 10, "age": random.normal(size=60)})
    rule = {"use": "knowledge.rule", "where": {"age": {"above": 5}}, "then": 1, "at_least": 0.9}
    model = LUSIClassifier(knowledge=[rule], kernel={"use": "kernel.linear"}, gamma=1.0).fit(X, y)
    model.save(tmp_path / "model.lusi")
    fitted = load_model(tmp_path / "model.lusi").model_.fitted
    general_notes, knowledge_notes = fitted.get_notes("general"), fitted.get_notes("knowledge")
    assert any(note.startswith("The column 'knowledge' alone determines") for note in general_notes)
    assert len(knowledge_notes) == 2
    assert sorted(general_notes + knowledge_notes) == sorted(model.details_["notes"])
