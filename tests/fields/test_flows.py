"""The closed forms that other tests rely on do solve the equations."""

import numpy as np
import pytest

from . import flows


@pytest.mark.parametrize("make", [flows.burgers, flows.poiseuille, flows.sphere])
def test_a_closed_form_balances_mass_and_momentum(make):
    flow, points = make(), np.random.default_rng(0).uniform(-4, 4, (200, 3))
    points, steps = points[np.linalg.norm(points, axis=1) > 2.5], 1e-3 * np.eye(3)
    gradient, velocity = flow.gradient(points), flow.velocity(points)
    laplacian = sum(flow.velocity(points + s) + flow.velocity(points - s) - 2 * velocity for s in steps) / 1e-6
    slope = np.stack([flow.pressure(points + s) - flow.pressure(points - s) for s in steps], -1) / 2e-3
    assert abs(np.einsum("nii->n", gradient)).max() < 1e-6
    np.testing.assert_allclose(
        np.einsum("nij,nj->ni", gradient, velocity), flow.viscosity * laplacian - slope, atol=0.01
    )
