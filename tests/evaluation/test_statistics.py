import numpy as np
import pytest
import torch

from bossflow.evaluation import statistics


def test_pairing_removes_the_spread_that_samples_share():
    errors = np.random.default_rng(0).lognormal(size=64)
    found = statistics.ratio(3 * errors, errors)
    assert (found.low, found.value, found.high) == pytest.approx((3, 3, 3))


def test_the_interval_of_a_mean_has_the_normal_width():
    found = statistics.mean(np.random.default_rng(0).normal(5, 1, 900))
    assert found.high - found.low == pytest.approx(2 * 1.96 / 30, rel=0.15)


@pytest.mark.parametrize("features", [4, 300])
def test_the_frechet_distance_of_a_shift_is_its_square(features):
    x = torch.randn(50, features, generator=torch.Generator().manual_seed(0))
    assert statistics.frechet_distance(x, x + 0.5) == pytest.approx(0.25 * features, rel=1e-3)


def test_the_kernel_distances_interval_covers_the_truth():
    """For N(0, 1) against N(1, 1), the kernel (xy + 1)³ gives 3·1² + 3·1² + 4², from the first three moments."""
    torch.manual_seed(0)
    found = [statistics.kernel_distance(torch.randn(600, 1), 1 + torch.randn(600, 1)) for _ in range(40)]
    assert np.mean([estimate.value for estimate in found]) == pytest.approx(22, rel=0.1)
    assert sum(estimate.low < 22 < estimate.high for estimate in found) >= 32
