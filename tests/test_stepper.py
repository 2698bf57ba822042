import numpy as np
import pytest
import scipy.fft
import torch
from diffusers import FluxPipeline
from hypothesis import given
from hypothesis import strategies as st
from problems import uniform
from torch._subclasses import FakeTensorMode

from bossflow.bands import Bands, Basis, rings_for
from bossflow.plan import Plan
from bossflow.stepper import Stepper

CPU = torch.device("cpu")


def banded_plan(shape, steps=3):
    torch.manual_seed(0)
    axes = torch.linalg.qr(torch.randn(shape[0], shape[0], dtype=torch.float64)).Q.tolist()
    bands = Bands(edges=rings_for(shape).edges, axes=axes)
    return Plan.of_table("Random", uniform(steps).sigmas, torch.randn(steps, bands.count, steps + 1), bands)


@given(st.lists(st.sampled_from([1, 2, 3, 7, 300]), min_size=1, max_size=3).filter(lambda s: s[0] < 9))
def test_the_transform_keeps_lengths_and_inverts(shape):
    basis, x = Basis(banded_plan(shape).bands, shape, None, CPU, torch.float64), torch.randn(2, *shape).double()
    assert torch.allclose(basis.merge(basis.split(x)), x)
    assert basis.gram(basis.split(x)[None]).sum() == pytest.approx(x.square().flatten(1).mean(1).sum().item())


def test_each_step_is_the_table_applied_in_the_dct_domain():
    shape = (3, 6, 5)
    plan, vectors = banded_plan(shape), torch.randn(4, 1, *shape).double()
    axes = np.array(plan.bands.axes)
    ring = np.searchsorted(plan.bands.edges, np.hypot(*np.meshgrid(np.arange(5) / 5, np.arange(6) / 6)))
    spectra = np.einsum("ac,nchw->nahw", axes, scipy.fft.dctn(vectors[:, 0].numpy(), axes=(2, 3), norm="ortho"))
    stepper = Stepper(plan, vectors[0])
    for k in range(3):
        weights = plan.table[k].reshape(3, -1, 4).numpy()[:, ring]
        mixed = np.einsum("ac,ahwn,nahw->chw", axes, weights, spectra)
        assert np.allclose(stepper.step(vectors[k + 1])[0], scipy.fft.idctn(mixed, axes=(1, 2), norm="ortho"))


def test_packed_latents_step_as_unpacked_ones():
    def pack(x):
        return FluxPipeline._pack_latents(x, 2, 4, 6, 10)

    plan, (x, v) = banded_plan((4, 6, 10)), torch.randn(2, 2, 4, 6, 10)
    assert torch.allclose(Stepper(plan, pack(x), (3, 5)).step(pack(v)), pack(Stepper(plan, x).step(v)), atol=1e-5)


def test_the_state_stays_float32_under_half_precision():
    plan, (x, v) = banded_plan((2, 8, 8)), torch.randn(2, 1, 2, 8, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        stepped = Stepper(plan, x).step(v)
    assert torch.equal(stepped, Stepper(plan, x.float()).step(v.float()))


def test_no_step_reads_a_value_back_from_the_device():
    """Fake tensors hold no values, so any such read, which on a GPU is a wait, raises."""
    x = torch.zeros(1, 2, 8, 300)
    stepper = Stepper(banded_plan(x.shape[1:]), x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert [stepper.step(x).shape for _ in range(3)] == [x.shape] * 3


def test_euler_keeps_no_old_velocities():
    stepper = Stepper(uniform(5), torch.zeros(1, 2))
    for _ in range(4):
        stepper.step(torch.ones(1, 2))
    assert not stepper.history
