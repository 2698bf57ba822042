"""Phase 1 of BOSS (Nguyen, Nguyen and Nguyen, ICLR 2024): the best K Euler steps, by dynamic programming.

One Euler jump from grid point j to k costs

    c_jk = mean over noises of ‖x_k − x_j − v(x_j, σ_j)·(σ_k − σ_j)‖²,

and the best schedule is the cheapest path from 0 to M with exactly K edges:

    V(j, 1) = c_jM,    V(j, k) = min over i > j of c_ji + V(i, k−1).
"""

import numpy as np
from numpy.typing import NDArray

from bossflow.schedules import Array


def jump_costs(gram: Array, grid: Array, states: Array, velocities: Array) -> Array:
    """c (M+1, M+1), infinite unless j < k. `states` and `velocities` are rows over the vectors of `gram`."""
    costs = np.full((len(grid), len(grid)), np.inf)
    for j in range(len(grid) - 1):
        misses = states[j + 1 :] - states[j] - np.outer(grid[j + 1 :] - grid[j], velocities[j])
        costs[j, j + 1 :] = ((misses @ gram) * misses).sum(1).clip(min=0)
    return costs


def cheapest_paths(costs: Array, most: int) -> dict[int, NDArray[np.int64]]:
    """For every K up to `most`, the K+1 indices of the cheapest path."""
    last = len(costs) - 1
    value, following = costs[:, last], [np.full(last + 1, last)]
    for _ in range(1, most):
        totals = costs + value
        value = totals.min(1)
        following.append(totals.argmin(1))
    paths = {}
    for steps in range(1, most + 1):
        path = [0]
        for choice in reversed(following[:steps]):
            path.append(choice[path[-1]])
        paths[steps] = np.array(path)
    return paths
