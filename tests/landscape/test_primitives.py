"""Each function's record against the function itself. A wrong entry could give a false proof."""

import mpmath
import numpy as np
import pytest

from precond_cli.landscape.arithmetic.floats import Floats
from precond_cli.landscape.arithmetic.intervals import Interval, Intervals
from precond_cli.landscape.arithmetic.primitives import PRIMITIVES, slope

pytestmark = pytest.mark.parametrize("name", PRIMITIVES)


def samples(name, *shape):
    low, high = np.clip(PRIMITIVES[name].domain.value, -5, 5)
    return np.random.default_rng(0).uniform(low, high, shape)


def test_the_shape_encloses_every_value(name):
    low, high = np.sort(samples(name, 2, 300), axis=0)
    values = PRIMITIVES[name].numpy(np.linspace(low, high, 200))
    bounds = Intervals(()).apply(name, Interval(low, high))
    assert ((bounds.low <= values) & (values <= bounds.high)).all()
    np.testing.assert_allclose(bounds, [values.min(axis=0), values.max(axis=0)], atol=0.03)


def test_values_slopes_and_bounds(name):
    f = PRIMITIVES[name]
    points = samples(name, 40)
    with mpmath.workdps(40):
        for u in map(mpmath.mpf, points):
            value = f.mpmath(mpmath.mp, u)
            rate = mpmath.diff(lambda v: f.mpmath(mpmath.mp, v), u)
            assert f.numpy(float(u)) == pytest.approx(float(value), rel=1e-14)
            assert slope(Floats(()), name, float(u)) == pytest.approx(float(rate), rel=1e-10)
            assert f.between[0] < value < f.between[1]


def test_the_domain_and_the_kink(name):
    f = PRIMITIVES[name]
    points = np.linspace(-3, 3, 20)
    low, high = f.domain.value
    with np.errstate(all="ignore"):
        is_inside = (points > low) & (points < high)
        assert (np.isfinite(f.numpy(points)) == is_inside).all()
        left, middle, right = f.numpy(np.array([-1e-6, 0, 1e-6]))
        assert f.has_kink == (abs(right - left) > 0.1 or abs(left + right - 2 * middle) > 1e-9)
