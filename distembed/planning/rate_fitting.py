"""Finds the rates under which the cost model best predicts measured step times."""

from collections.abc import Sequence

import numpy as np

from distembed.planning.estimate import Estimate
from distembed.planning.rates import Rates

PULL = 0.06  # a rate e times its starting value counts as much as one step time that is wrong by this part
ROUNDS = 60


def fit_rates(estimates: Sequence[Estimate], measured: Sequence[float], start: Rates) -> Rates:
    """Least squares on logarithms, so errors are relative and rates stay positive.

    A rate that the measurements say nothing about keeps its value in `start`.
    """

    def rates(logs: np.ndarray) -> Rates:
        return Rates(*(np.array(start) * np.exp(logs)).tolist())

    def errors(logs: np.ndarray) -> np.ndarray:
        trial = rates(logs)
        predicted = [estimate.step_seconds(trial) for estimate in estimates]
        return np.concatenate([np.log(np.divide(predicted, measured)), PULL * logs])

    logs, damping = np.zeros(len(start)), 1e-2
    for _ in range(ROUNDS):  # Levenberg-Marquardt
        error = errors(logs)
        slopes = np.column_stack([(errors(logs + step) - error) / 1e-4 for step in 1e-4 * np.eye(len(logs))])
        move = np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(logs)), -slopes.T @ error).clip(-1, 1)
        if np.abs(move).max() < 1e-3:
            break
        better = np.square(errors(logs + move)).sum() < np.square(error).sum()
        logs, damping = (logs + move, damping / 3) if better else (logs, damping * 4)
    return rates(logs)
