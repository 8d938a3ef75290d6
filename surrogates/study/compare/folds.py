"""Which rows belong together, and how they are split so that a score is that of new runs."""

import numpy as np
import pandas as pd

from surrogates.preprocessing.input_table import InputTable
from surrogates.study.compare.layouts import RUN_ID, SEED, TIME, is_run_id, matches_name, splits_rows

MIN_GROUPS = 3
MIN_GROUPS_TO_SAMPLE_WHOLE = 1000  # with fewer, a sample of whole groups would cover the inputs badly

Split = tuple[np.ndarray, np.ndarray]  # the training rows and the test rows


def number_rows(table: pd.DataFrame) -> np.ndarray:
    """A code for each row, which equal rows share, in order of first appearance."""
    return table.groupby(list(table), observed=True, dropna=False, sort=False).ngroup().to_numpy()


def compute_canonical_order(X: pd.DataFrame, Y: pd.DataFrame, tie_breakers: list[np.ndarray]) -> np.ndarray:
    """A pseudo-random order of the rows, which depends on the ranks of their values alone.

    So it is the same for any order of rows or columns, any names and units, and either sign of an output.
    """
    x_ranks = np.column_stack([_center_ranks(column) for _, column in X.items()])
    y_ranks = np.column_stack([_center_ranks(column) for _, column in Y.items()])
    # Sort the columns by integer moments, which are exact. Only Y can tell the columns of a grid apart.
    signatures = [
        np.abs(y_ranks.T @ x_ranks**2).sum(0),
        np.abs(y_ranks.T @ x_ranks).sum(0),
        (x_ranks.sum(1) + 1) ** 2 @ x_ranks,
        X.nunique().to_numpy(),
    ]
    columns = x_ranks.T[np.lexsort(signatures)]
    order = np.lexsort([*tie_breakers, np.abs(y_ranks).sum(1), *columns])
    # Sorted rows would mislead a user's estimator that tunes itself on consecutive folds.
    return np.random.default_rng(0).permutation(order)


def _center_ranks(column: pd.Series) -> np.ndarray:
    """Twice the mid-ranks less their mean, as integers. A missing value gets 0."""
    ranks = (column.astype(str) if column.dtype == "category" else column).rank()
    return (2 * ranks - ranks.count() - 1).fillna(0).to_numpy(np.int64)


def find_run_labels(table: pd.DataFrame, inputs: list[str]) -> np.ndarray | None:
    """If the rows are steps of runs, a code for each row that a run shares with all runs of its setting.

    The steps are the inputs that vary under a run id, or else those that are named like a time.
    """
    ids = [name for name in table if name not in inputs and is_run_id(table[name])]
    run_ids = [name for name in ids if matches_name(RUN_ID, name)]
    steps: list[str] = []
    for key in [[name] for name in run_ids] + [ids] * bool(ids):
        varying = [name for name in inputs if splits_rows(table, name, key)]
        # If every input varies and settings recur under other ids, the id only counts replicates.
        counts_replicates = key[0] not in run_ids or splits_rows(table, key[0], inputs)
        if varying != inputs or not counts_replicates:
            steps += varying
    steps = steps or [name for name in inputs if matches_name(TIME, name)]
    setting = [name for name in inputs if name not in steps]
    for key in filter(None, (setting, setting + ids)):  # with few settings, each run is a group
        labels = number_rows(table[key])
        if labels.max() + 1 >= MIN_GROUPS and any(splits_rows(table, step, key) for step in steps):
            return labels
    return None


def find_groups(X: pd.DataFrame, labels: np.ndarray | None) -> np.ndarray:
    """A code for each row, shared with its replicates, its rounded copies and the rows of its label."""
    if labels is not None and splits_rows(
        pd.DataFrame({"site": number_rows(X), "label": labels}), "label", ["site"]
    ):
        return labels  # runs that share their inputs would all merge into one group
    table = InputTable.from_rows(X, labels)
    return pd.factorize(table.setting_index if table.group is None else table.group[table.setting_index])[0]


def find_seed_columns(table: pd.DataFrame, inputs: list[str]) -> list[str]:
    return [
        name
        for name in table
        if name not in inputs and matches_name(SEED, name) and table[name].notna().all()
    ]


def find_shared_seeds(seeds: pd.DataFrame, groups: np.ndarray) -> np.ndarray | None:
    """A code for each row's seed, if in one of these columns the average seed serves several groups."""
    for name in seeds:
        codes = number_rows(seeds[[name]])
        if pd.Series(groups).groupby(codes).nunique().mean() >= 2:
            return codes
    return None


def _permute_labels(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each row, the index of its label in a random permutation of the labels that occur."""
    return np.unique(rng.permutation(labels.max() + 1)[labels], return_inverse=True)[1]


def sample_rows(groups: np.ndarray, max_rows: int, seed: int) -> np.ndarray:
    """Up to `max_rows` random rows, in whole groups if there are many groups."""
    rng = np.random.default_rng(seed)
    group_indices = _permute_labels(groups, rng)
    if group_indices.max() >= MIN_GROUPS_TO_SAMPLE_WHOLE:
        order = np.argsort(group_indices, kind="stable")
    else:
        order = rng.permutation(len(groups))
    return np.sort(order[:max_rows])


def split_folds(
    X: pd.DataFrame,
    rows: np.ndarray,
    groups: np.ndarray,
    seeds: np.ndarray | None,
    fold_count: int,
    seed: int,
) -> tuple[list[Split], list[str]]:
    """Grouped k-fold splits of `rows`, whose two sides share no group and no seed; and notes."""
    rng = np.random.default_rng(seed)
    group_indices = _permute_labels(groups[rows], rng)
    group_count = group_indices.max() + 1
    if group_count < MIN_GROUPS:
        raise ValueError(
            f"A comparison needs at least {MIN_GROUPS} distinct input rows or groups, and has {group_count}."
        )
    fold_count = min(fold_count, group_count)
    notes = []
    if seeds is None or seeds.max() == 0:
        row_folds = group_indices % fold_count
        masks = [(row_folds != fold, row_folds == fold) for fold in range(fold_count)]
    else:
        masks = _split_groups_and_seeds(group_indices, _permute_labels(seeds[rows], rng), fold_count, rng)
        notes.append("Runs share seeds, so each model was scored on seeds that it had not seen.")

    splits = []
    unscored_count = 0
    for train_mask, test_mask in masks:
        train = rows[train_mask]
        test = rows[test_mask]
        has_known_categories = np.ones(len(test), dtype=bool)
        for _, column in X.select_dtypes("category").items():
            has_known_categories &= column.iloc[test].isin(column.iloc[train].unique()).to_numpy()
        splits.append((train, test[has_known_categories]))
        unscored_count += np.sum(~has_known_categories)
    if unscored_count:
        notes.append(f"{unscored_count:,} runs were not scored, since their category is in no other fold.")
    return splits, notes


def _split_groups_and_seeds(
    groups: np.ndarray, seeds: np.ndarray, fold_count: int, rng: np.random.Generator
) -> list[Split]:
    """Each fold's training and test masks. A group is tested once, on the seed fold of one of its rows."""
    seed_fold_count = min(fold_count, seeds.max() + 1)
    seed_folds = seeds % seed_fold_count
    repeat_count = round(fold_count / seed_fold_count)
    tested_seed_folds = (
        pd.Series(seed_folds).sample(frac=1, random_state=rng).groupby(pd.Series(groups)).first()
    )
    row_folds = tested_seed_folds.to_numpy()[groups] + seed_fold_count * (groups % repeat_count)
    masks = []
    for fold in range(seed_fold_count * repeat_count):
        has_test_seed = seed_folds == fold % seed_fold_count
        masks.append(((row_folds != fold) & ~has_test_seed, (row_folds == fold) & has_test_seed))
    return masks
