"""Migration from format version 2 to version 3, which renames fields and gives each note a topic."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lusi_engine.storage import ModelDocument

# Old and new field names by tag. An untagged engine class, which a plugin's fitted object can hold, is listed
# under its version 2 class name.
_FIELD_NAMES = {
    "Batch": {
        "carried": "passthrough_columns",
        "other_labels": "unseen_labels",
        "percents": "percent_columns",
        "last": "is_last",
    },
    "Cases": {"row_of": "row_indices", "leaving": "held_out_weights"},
    "Classes": {"width": "output_count"},
    "Dependence": {"clock": "order_column"},
    "Failure": {"of_input": "is_user_error"},
    "Features": {"copies": "augmentations"},
    "Fold": {"units": "groups", "with_shards": "includes_shards"},
    "Pieces": {"shares": "fractions", "apart": "target_offsets", "of_case": "segment_indices"},
    "Problem": {"first_left_out": "first_loo_row"},
    "Results": {"validated": "fold_scores"},
    "RowIndex": {"places": "index_by_digest"},
    "Table": {"shown": "displayed_columns", "most_shown": "max_displayed_rows"},
    "Values": {"width": "output_count"},
    "_ChangedShard": {"change": "transform"},
    "baselines.boosting": {"start": "initial_scores", "class_count": "output_count"},
    "baselines.forest": {"class_count": "output_count"},
    "baselines.logistic": {"class_count": "output_count"},
    "baselines.ridge": {"class_count": "output_count"},
    "baselines.svm": {
        "vectors": "support_vectors",
        "votes": "classifiers",
        "chosen": "fit_details",
        "class_count": "output_count",
    },
    "baselines.svr": {"vectors": "support_vectors", "chosen": "fit_details", "class_count": "output_count"},
    "baselines.votes": {"ends": "class_ends"},
    "compact.inputs": {"marks": "indicators"},
    "compact.marks": {"gapped": "missing_columns"},
    "compact.ramps": {"units": "scales"},
    "compact.student": {"inputs": "encoder", "always_double": "force_float64"},
    "compact.terms": {"runs": "character_ngrams"},
    "engine.column": {"width": "sparse_column_count"},
    "engine.function": {"single": "use_float32"},
    "engine.origin": {"place": "key_path"},
    "images.copies": {"ink": "normaliser", "moves": "motions"},
    "images.ink_transform": {"ink": "normaliser"},
    "images.patches": {"ink": "normaliser"},
    "knowledge.additive": {"noise": "noise_std"},
    "knowledge.basis": {"standardised": "standardiser", "axes": "projection", "bent": "nonlinear_columns"},
    "knowledge.bounds": {
        "floors": "lower_bounds",
        "ceilings": "upper_bounds",
        "directed": "monotonic_outputs",
    },
    "knowledge.correction": {"terms": "functions", "sharpness": "base_slope"},
    "knowledge.curve": {"index": "column_index", "at_gap": "missing_height"},
    "knowledge.directed": {"lumping": "grouping"},
    "knowledge.head": {
        "trust": "correction_weight",
        "exact": "exact_functions",
        "monotone": "monotonic_model",
    },
    "knowledge.inputs": {"pinned_columns": "monotonic_columns", "terms": "functions"},
    "knowledge.lumping": {"directed": "monotonic_outputs", "others": "other_outputs"},
    "knowledge.multiplicative": {"least": "min_prediction"},
    "knowledge.network": {"direct": "linear_weights", "first": "hidden_weights", "second": "output_weights"},
    "knowledge.standardised": {"bent": "nonbinary_columns"},
    "linear.machine": {"blocks": "total_weight", "stopped": "stop_reason", "class_count": "output_count"},
    "linear.srm": {"winner": "best_classifier", "chosen": "best_index", "rows": "row_count"},
    "lusi.compression": {"least": "min_z", "most": "max_z"},
    "lusi.fitted": {"sure_sets": "conformal_sets", "spread": "interval_model", "left_out": "out_of_fold"},
    "lusi.head": {"calibrated": "fitted_calibration"},
    "lusi.indicators": {"which": "column_indices"},
    "lusi.left_out": {"places": "row_indices"},
    "lusi.ranks": {"chances": "probabilities"},
    "lusi.score": {"rows": "scored_rows", "of_rows": "total_rows", "class_shares": "class_priors"},
    "lusi.spread": {
        "function": "noise_model",
        "by_row": "noise_slope",
        "by_size": "magnitude_slope",
        "ranks": "residual_distribution",
    },
    "lusi.uninformed": {"classes": "class_count"},
    "lusi.value_head": {"scales": "scaler", "compressed_share": "compressed_weight"},
    "networks.network": {"class_count": "output_count"},
    "predicates.call": {"layout": "input_columns"},
    "predicates.groups": {"cuts": "column_bins", "members": "bin_indices"},
    "predicates.in_levels": {"levels": "categories"},
    "predicates.in_spans": {"spans": "intervals"},
    "predicates.on_table": {"call": "caller"},
    "predicates.pick": {"member": "invariant"},
    "predicates.selection": {"picks": "selected"},
    "predicates.variables": {"sources": "column_indices", "units": "scales"},
    "solvers.grove": {"questions": "split_indices"},
    "text.joined": {"widths": "feature_counts"},
    "text.span": {
        "vectors": "vectoriser",
        "owners": "centre_indices",
        "starts": "column_starts",
        "complete": "has_residual_feature",
    },
    "text.sparse_vectors": {"unit": "scale"},
    "text.vocabulary": {"used": "column_indices", "rarities": "idf"},
    "transforms.encoding": {
        "numbers": "numeric_indices",
        "fills": "fill_values",
        "waves": "cyclic_indices",
        "gapped": "missing_indicator_indices",
        "categories": "category_indices",
        "truths": "boolean_indices",
        "hidden": "cyclic_only_indices",
    },
    "transforms.ranking": {"ranked": "ranked_indices", "heights": "knot_values"},
}

_CLASS_NAMES = {
    "Cases": "UniqueSamples",
    "Classes": "ClassificationTarget",
    "Embedding": "FeatureMap",
    "Exhibit": "ReportElement",
    "Features": "TrainingFeatures",
    "GivenMatrix": "PrecomputedMatrix",
    "KnownSteps": "StepCache",
    "Pieces": "GroupSegments",
    "Range": "SearchRange",
    "Trial": "SearchTrial",
    "Values": "RegressionTarget",
    "_ChangedShard": "_TransformedShard",
    "_Slice": "_InMemoryShard",
}


def migrate_names(document: ModelDocument) -> None:
    """Replace the version 2 names of fields and untagged classes with the version 3 names."""
    for tag, field_names in _FIELD_NAMES.items():
        for old_name, new_name in field_names.items():
            document.rename_field(tag, old_name, new_name)
    document.rename_classes(_CLASS_NAMES)


def migrate_notes(document: ModelDocument) -> None:
    """Give each note of a fit a topic. Version 2 stored only the text, and identified the topic by a word."""
    for record in document.objects("lusi.record"):
        has_knowledge = bool(record.get("knowledge"))
        record["notes"] = tuple(
            document.new(
                "lusi.note",
                text=text,
                topic="knowledge" if has_knowledge and "knowledge" in text else "general",
            )
            for text in record["notes"]
        )
