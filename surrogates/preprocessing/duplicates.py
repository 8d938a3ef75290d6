"""Finds rows that are equal, exactly or up to rounding, and rows that labels connect."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

ROUNDING_DISTANCE = 1e-3  # of each input's range: what rounding to three decimals can do
ISOLATION_RATIO = 0.02  # a copy is at least this much nearer than the other neighbors
SCREENED_ROWS = 1000  # a table in which none of so many has a copy has too few to matter

Pairs = tuple[np.ndarray, np.ndarray]  # of row indices


def find_distinct_rows(columns: Iterable[np.ndarray], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first index of each distinct row, in sorted order; and each row's index in that order."""
    first = np.zeros(1, dtype=int)
    inverse = np.zeros(row_count, dtype=int)
    for column in columns:  # one at a time: `np.unique(x, axis=0)` is slow and copies x several times
        if len(first) < row_count and (column != column[first][inverse]).any():
            rank = np.unique(column, return_inverse=True)[1]
            _, first, inverse = np.unique(inverse * row_count + rank, return_index=True, return_inverse=True)
    return first, inverse


def label_components(row_count: int, pairs: Pairs) -> np.ndarray:
    """The connected component of each row, numbered in the order of their first rows."""
    graph = coo_array((np.ones(len(pairs[0])), pairs), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def pair_by_label(labels: np.ndarray, rows: np.ndarray) -> Pairs:
    """Pairs that connect all `rows` with the same label."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return rows, rows[first[inverse]]


def find_rounded_copies(x: np.ndarray) -> Pairs:
    """Pairs of distinct, scaled rows that are one setting, written with more and with fewer digits."""
    row_count, input_count = x.shape
    if row_count < 5 or not input_count:
        return np.zeros(0, dtype=int), np.zeros(0, dtype=int)
    # Copies are close in any projection, and a tree is fast in three dimensions.
    directions = np.random.default_rng(0).normal(size=(input_count, min(input_count, 3)))
    points = x @ np.linalg.qr(directions).Q
    tree = KDTree(points, leafsize=64, balanced_tree=False, compact_nodes=False)
    for rows in (np.arange(0, row_count, 1 + row_count // SCREENED_ROWS), np.arange(row_count)):
        nearest = tree.query(points[rows], 4)[1][:, 1:]
        distances = np.zeros(nearest.shape)
        dimension = np.zeros(len(rows))  # in which the neighbors differ: categories and levels do not count
        for column in x.T:
            differences = np.abs(column[nearest] - column[rows, None])
            distances = np.maximum(distances, differences)
            dimension += differences.any(axis=1)
        # Random rows are this isolated in at most one table of a hundred.
        ratio = np.minimum(ISOLATION_RATIO, (0.01 / row_count) ** (1 / dimension))
        is_copy = distances[:, 0] < np.minimum(ROUNDING_DISTANCE, ratio * distances[:, -1])
        if row_count <= SCREENED_ROWS or not is_copy.any():
            break
    return rows[is_copy], nearest[is_copy, 0]


def may_be_rounded_copies(settings: KDTree, x: np.ndarray) -> np.ndarray:
    """Which new rows `find_rounded_copies` could pair with one of `settings`, with a margin of two."""
    max_distance = ROUNDING_DISTANCE / ISOLATION_RATIO
    first, _, third = settings.query(x, 3, p=np.inf, distance_upper_bound=max_distance)[0].T
    return first < 2 * np.minimum(ROUNDING_DISTANCE, ISOLATION_RATIO * third)
