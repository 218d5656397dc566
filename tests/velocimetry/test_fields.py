import jax
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax import (
    Flag,
    Grid,
    Particles,
    ReconstructionError,
    VectorField,
    correlate,
    correlate_volumes,
    render_volume,
    track_particles,
)
from aipr_jax.geometry.vectors import node_points
from aipr_jax.piv.results.field_plots import draw_planes
from aipr_jax.velocimetry.blas import one_blas_thread
from aipr_jax.velocimetry.derived import Moments
from aipr_jax.velocimetry.fourier import cross_correlate
from aipr_jax.velocimetry.outliers import median_test

GRID, SPIN = Grid.centred((48, 96, 120), 0.05), np.array([0.01, -0.02, 0.04])
FLOWS = {
    "shift": lambda p: np.broadcast_to(0.05 * np.array([1, -2, 3]), p.shape),
    "fast": lambda p: np.broadcast_to(0.05 * np.array([13.3, -6.6, 0.4]), p.shape),
    "rotation": lambda p: np.cross(SPIN, p),
    "shear": lambda p: 0.1 * np.sin(2 * p[..., [1, 0, 0]]) * [1, 0, 0.5],
}


def ends(flow, seed=0):
    middle = np.random.default_rng(seed).uniform(-4, 4, (5000, 3))
    return [middle + way * flow(middle) / 2 for way in (-1, 1)]


def measure(technique, first, second, **options):
    if technique == "tracking":
        rng = np.random.default_rng(0)
        noisy = [p[GRID.contains(p)] + rng.normal(0, 0.002, (GRID.contains(p).sum(), 3)) for p in (first, second)]
        return track_particles(*(rng.permutation(p) for p in noisy), GRID, spacing=8, **options)[0]
    return correlate_volumes(*(render_volume(Particles(p, np.ones(len(p))), GRID) for p in (first, second)), GRID)


@pytest.mark.parametrize("technique", ["tracking", "correlation"])
@pytest.mark.parametrize("flow", FLOWS)
def test_known_flows(technique, flow):
    field = measure(technique, *ends(FLOWS[flow]))
    error = (field.vectors - FLOWS[flow](node_points(field.grid)))[1:-1, 2:-2, 2:-2] / GRID.voxel_size
    assert np.isfinite(error).mean() > 0.99 and np.sqrt(np.nanmean(error**2)) < 0.08
    if flow == "rotation":
        assert_allclose(np.nanmedian(aipr_jax.vorticity(field), (0, 1, 2)), 2 * SPIN, atol=0.003)


@pytest.mark.parametrize("technique", ["tracking", "correlation"])
def test_no_vectors_without_particles_or_without_a_common_pattern(technique):
    first, second = ends(FLOWS["shift"])
    field = measure(technique, first[first[:, 0] < 0], second[first[:, 0] < 0])
    void = field.grid.coordinates(0) > 0.7
    assert (field.flag[..., void] == Flag.MASKED).all() and np.isnan(field.vectors[:, :, void]).all()
    assert (np.isfinite(field.vectors[..., 0]) == np.isin(field.flag, [Flag.MEASURED, Flag.FILLED])).all()
    with pytest.raises(ReconstructionError):
        measure(technique, first, ends(FLOWS["shift"], 1)[1])


def test_ghosts_find_no_partner():
    rng, (first, second) = np.random.default_rng(1), ends(FLOWS["shear"])
    inside = GRID.contains(first)
    haunted = [np.r_[p[inside], rng.uniform(*GRID.bounds.T, (200, 3))] for p in (first, second)]
    _, matches = track_particles(*haunted, GRID)
    assert (matches.first != matches.second).sum() <= 3 and len(matches.first) > 0.95 * inside.sum()


def test_the_divergence_free_fit_is_and_its_sigma_is_honest():
    rng, nodes = np.random.default_rng(0), Grid.centred((10, 16, 20), 0.2)
    places = rng.uniform(-3, 3, (2000, 3))
    noisy = FLOWS["shear"](places) + rng.normal(0, 0.01, places.shape)
    fields = [aipr_jax.fit_field(places, noisy, nodes, divergence_free=own) for own in (False, True)]
    central = [sum(np.gradient(field.vectors[..., c], axis=2 - c) for c in range(3)) for field in fields]
    plain, free = (np.nanstd(divergence[1:-1, 1:-1, 1:-1]) for divergence in central)
    assert free < 0.1 * plain
    assert 0.5 < np.nanstd((fields[0].vectors - FLOWS["shear"](node_points(nodes))) / fields[0].sigma) < 1.5


def test_blas_gets_its_threads_back_from_the_last_of_several_fits():
    def threads():
        return {own["num_threads"] for own in threadpoolctl.threadpool_info() if own["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        before, (first, second) = threads(), (one_blas_thread() for _ in range(2))
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() <= {1}
        second.__exit__(None, None, None)
        assert threads() == before


def test_odd_windows_empty_windows_and_the_search_edge():
    first, second = (render_volume(Particles(p, np.ones(len(p))), GRID) for p in ends(FLOWS["shift"]))
    first[:, :, :40] = 0
    options = {"window": (21, 32, 27), "step": (20, 30, 40)}
    found = np.asarray(correlate(first, second, **options).displacement)
    assert np.isnan(found[:, :, 0]).all()
    assert_allclose(found[:, :, 1:], np.broadcast_to([1, -2, 3], found[:, :, 1:].shape), atol=0.12)
    assert np.isnan(correlate(second, np.roll(second, 8, 0), **options).displacement).all()


@pytest.mark.parametrize("shape", [(7, 10, 9), (8, 5, 6)])
def test_matrix_products_correlate_as_ffts_do(shape):
    (a, b), shifts = np.random.default_rng(0).normal(size=(2, *shape)), [np.arange(-2, n) for n in (3, 2, 1)]
    expected = np.fft.ifftn(np.fft.fftn(a).conj() * np.fft.fftn(b)).real[np.ix_(*shifts)]
    assert_allclose(jax.jit(lambda *pair: cross_correlate(*pair, shifts))(a, b), expected, atol=1e-4)


def test_the_median_test_spares_a_steep_gradient():
    vectors = node_points(Grid.centred((5, 6, 7)))[..., ::-1] * 0.8
    vectors[2, 3, 4] += 6
    assert np.argwhere(median_test(vectors)).tolist() == [[2, 3, 4]]


def test_derived_values_and_the_picture_of_a_solid_rotation():
    grid = Grid.centred((4, 5, 6), 0.5)
    vectors = np.cross(SPIN, node_points(grid))
    field = VectorField(grid, vectors, vectors, np.zeros(grid.shape, np.int8))
    assert_allclose(aipr_jax.q_criterion(field), SPIN @ SPIN)
    panels = draw_planes(grid, vectors, aipr_jax.vorticity(field), "mm", "", signed=True).axes
    for axes, (right, up, normal) in zip(panels, ((0, 1, 2), (0, 2, 1), (1, 2, 0)), strict=False):
        (arrows,), points = (
            axes.collections,
            np.full((len(axes.collections[0].X), 3), grid.coordinates(normal)[(grid.counts[normal] - 1) // 2]),
        )
        points[:, [right, up]] = arrows.XY
        assert_allclose(np.c_[arrows.U, arrows.V], np.cross(SPIN, points)[:, [right, up]], atol=1e-12)
        assert_allclose(axes.images[0].get_array(), 2 * SPIN[normal])
        assert not axes.yaxis_inverted()


def test_moments_pass_over_gaps():
    series, moments = np.random.default_rng(0).normal(1e4, 1, (9, 2, 3, 4, 3)), Moments((2, 3, 4))
    series[::2, 0] = np.nan
    for vectors in series:
        moments.add(vectors)
    assert_allclose([moments.mean, moments.rms], [np.nanmean(series, 0), np.nanstd(series, 0)])
