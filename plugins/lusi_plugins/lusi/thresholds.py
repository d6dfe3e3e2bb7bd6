"""The data sizes at which the default model changes its behaviour. Row counts are of distinct rows."""

# Choice of members for a table.
MIN_ROWS_FOR_FEATURE_LEARNING = 20  # From this size, members use supervised transforms.
TINY_TABLE_ROWS = 500  # Up to this size: a smooth member (always, if grouped) and more optional members.
SMALL_TABLE_ROWS = 2000  # Up to this size: a wide member, optional members, and two-way cross-fitting.
MIN_ROWS_FOR_EXTRA_ROUNDS = 16_000  # Of transform.relevance.
MIN_ROWS_FOR_SHORTLIST = 15_000  # From this size, only the kernels that have weight on a sample are fitted.
SHORTLIST_ROWS = 3000  # The size of that sample.
MAX_COLUMNS_TO_ROTATE = 400
MAX_COLUMNS_TO_RANK = 2000  # Each column is ranked in a separate step.
MAX_COLUMNS_FOR_V = 200  # For the optional member with a V-matrix.
MAX_CLASSES_FOR_MARGIN = 5  # solver.margin needs one fit per class.
MAX_CLASSES_FOR_MARGIN_ON_TINY_TABLE = 20
MAX_CLASSES_FOR_TREES = 30
# Maximum row count: the depth, bins, rounds and rate of solver.trees.
TREE_SETTINGS = {2000: (4, 32, 150, 0.2), 5000: (4, 128, 150, 0.2), float("inf"): (5, 256, 300, 0.25)}
MAX_TERMS = 2000  # Predicates with more columns become soft invariants.

# Choice of solver.
MAX_EXACT_ROWS = 8000  # Above this, a Nyström fit of the same quality is cheaper.
MAX_EXACT_TABLE_ROWS = 4999  # For a table's ensemble. Above this, solver.nystrom holds out a fifth.
TABLE_CENTRES, MIN_ROWS_FOR_EXTRA_CENTRES = 2000, 20_000  # For one kernel; then it grows as √rows.
MAX_EXACT_ROWS_WITH_V = 4000
MAX_IN_MEMORY_FEATURE_ROWS = 100_000  # Above this, features are computed blockwise.

# Choice of training and validation rows.
MAX_TUNING_ROWS = 1000  # For the hyperparameter search.
DISTANCE_SAMPLE_ROWS = 200  # For the typical distance, which scales the search range of a kernel width.
TRANSFORM_TRAIN_ROW_RANGE = (1000, 2000)  # Rows that fit supervised transforms, above SMALL_TABLE_ROWS.
TRANSFORM_TRAIN_FRACTION = 1 / 8
MAX_SCORED_ROWS = 2000  # In a cross-fit, above SMALL_TABLE_ROWS.
MIN_SCORED_GROUPS = 100  # If those rows span fewer groups, all rows are scored.
FOLD_COUNT = 5  # Where there is no closed-form leave-one-out.
SCORING_FOLDS, SCORING_FOLDS_ON_TINY_TABLE = 3, 5  # To cross-validate the ensemble weights and the head.
NOISE_SAMPLE_ROWS = 600  # To fit the noise model for prediction intervals.
MIN_ROWS_FOR_ONE_FOLD = 5000  # From this size, one fold is enough for calibration.

# Threading.
# Smaller fits are bound by Python; larger ones use every thread.
PARALLEL_MEMBER_ROW_RANGE = range(300, 5001)
ROWS_PER_THREAD = 1000  # The rows of one fit that saturate a thread.
