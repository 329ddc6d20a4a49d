"""The few columns of a cost table that serve all of its rows best."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array, eye, hstack

_PATIENCE_S = 30.0  # after which the solver's best so far will do


def best_cover(costs: NDArray[np.float64], limit: int) -> list[int] | None:
    """At most `limit` columns that minimise the sum of each row's least cost; None if no such set serves every row.

    An infinite cost forbids a pair. This is the p-median problem, on which a greedy choice can miss the only cover.
    """
    rows, columns = np.nonzero(np.isfinite(costs))
    pairs, (height, width) = len(rows), costs.shape
    if len(set(rows)) < height:
        return None
    # The variables: whether each column is taken, then whether each allowed pair is used.
    ones, numbers = np.ones(pairs), np.arange(pairs)
    taken = np.r_[np.ones(width), np.zeros(pairs)]
    each_row_once = coo_array((ones, (rows, width + numbers)), (height, width + pairs))
    only_if_taken = hstack([coo_array((-ones, (numbers, columns)), (pairs, width)), eye(pairs)])
    solution = milp(
        np.r_[np.full(width, 1e-6), costs[rows, columns]],  # a column that gains nothing is left out
        integrality=taken,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(each_row_once, 1, 1),
            LinearConstraint(only_if_taken, ub=0),
            LinearConstraint(taken, ub=limit),
        ],
        options={"time_limit": _PATIENCE_S},
    )
    return None if solution.x is None else [int(column) for column in np.flatnonzero(solution.x[:width] > 0.5)]
