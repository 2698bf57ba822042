from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import Counted, error, flow_of, mixture_velocity, uniform

import bossflow
from bossflow.draws import PROBE_CALLS
from bossflow.searching.bellman import cheapest_paths


def cheapest_by_brute_force(cost, last, steps):
    return min(total(cost, (0, *inner, last)) for inner in combinations(range(1, last), steps - 1))


def total(cost, path):
    return sum(cost(j, k) for j, k in pairwise(path))


@given(st.integers(1, 9), st.integers(0, 1000))
def test_one_table_gives_the_cheapest_path_for_every_k(last, seed):
    costs = np.random.default_rng(seed).integers(0, 9, (last + 1, last + 1)).astype(float)
    costs[np.tril_indices(last + 1)] = np.inf
    for steps, path in cheapest_paths(costs, last).items():
        assert (len(path), path[0], path[-1]) == (steps + 1, 0, last)
        assert total(costs.item, path) == cheapest_by_brute_force(costs.item, last, steps)


@given(st.integers(2, 8), st.integers(0, 1000))
def test_the_search_minimises_the_papers_cost(last, seed):
    states, velocities = [torch.randn(5, 6, generator=torch.Generator().manual_seed(seed))], []
    for j in range(last):
        velocities.append(mixture_velocity(states[j], torch.full((5,), 1 - j / last)))
        states.append(states[j] - velocities[j] / last)

    def cost(j, k):
        return (states[k] - states[j] + velocities[j] * (k - j) / last).square().mean().item()

    plans = bossflow.search(flow_of(), range(1, last + 1), method="bellman", grid=last, noise=states[0])
    for steps, plan in plans.items():
        path = [round((1 - sigma) * last) for sigma in plan.sigmas]
        assert total(cost, path) == pytest.approx(cheapest_by_brute_force(cost, last, steps), rel=1e-4, abs=1e-9)


def test_the_defaults_are_the_papers():
    model = Counted()
    plan = bossflow.search(flow_of(model), 4, method="bellman")
    assert len(model.sigmas) == 100 * 100 + PROBE_CALLS
    assert np.allclose(np.array(plan.sigmas) * 100, np.round(np.array(plan.sigmas) * 100))
    assert error(flow_of(), plan) < error(flow_of(), uniform(4))
