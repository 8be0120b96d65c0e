"""Sizes are read where they are needed."""

import pytest

from tests.support import check, parse, randn


@pytest.mark.parametrize("flat", [False, True])
def test_a_step_that_is_only_measured_is_dropped(flat):
    """NonZero's own transpose has no user once its size is read from its input."""
    model = parse("""g (float[n] x) => (rows, zeros) {
        found = NonZero(x)
        rows = Transpose(found)
        count = Shape <end = 1> (rows)
        zeros = ConstantOfShape(count)
    }""")
    check(model, {"x": randn(9).round()}, flat=flat)
