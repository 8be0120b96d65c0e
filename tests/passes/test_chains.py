import pytest

from tests.passes.support import build, calls, x_of


def chain(declared, *steps):
    """A list reshapes, a tuple permutes, and +1 or -1 adds or drops that axis."""
    lines, constants = [], {}
    for i, step in enumerate(steps):
        x, y = f"v{i}" if i else "x", f"v{i + 1}" if i + 1 < len(steps) else "y"
        if isinstance(step, tuple):
            lines.append(f"{y} = Transpose<perm={list(step)}>({x})")
            continue
        listed = isinstance(step, list)
        op = "Reshape" if listed else "Unsqueeze" if step > 0 else "Squeeze"
        constants[f"c{i}"] = step if listed else [abs(step)]
        lines.append(f"{y} = {op}({x}, c{i})")
    return build(f"float[{declared}] x", " ".join(lines), **constants)


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ([+1, (0, 3, 1, 4, 2), -2], {"permute": 1}),
        ([+1, +1, +4], {"getitem": 1}),
        ([(0, 2, 3, 1), [0, 12, 6], (0, 2, 1)], {"reshape": 1}),
        ([[0, 6, 12], (0, 2, 1), [0, 3, 4, 6]], {"permute": 1}),
        ([[0, 6, 12], (0, 2, 1), [0, 72]], {"permute": 1, "reshape": 1}),
        ([[0, 72], +1, +1], {"reshape": 1}),
        (
            [(0, 2, 3, 1), [0, 3, 4, 2, 3], (0, 3, 1, 2, 4)],
            {"reshape": 1, "permute": 1},
        ),
        # A reshape that cuts across the axes can't be followed.
        ([(0, 1, 3, 2), [0, 8, 9], (0, 2, 1)], {"transpose": 2, "reshape": 1}),
        # Nor is there a shorter way to cut an image into windows.
        (
            [[0, 6, 3, 2, 2], (0, 3, 1, 2, 4), [-1, 18, 2]],
            {"reshape": 2, "permute": 1},
        ),
    ],
)
def test_the_shortest_chain(steps, left):
    model = chain("N, 6, 3, 4", *steps)
    assert calls(model, x_of(2, 6, 3, 4), x_of(1, 6, 3, 4)) == left


@pytest.mark.parametrize(
    ("shape", "order", "stays"),
    [
        ((2, 6, 1, 1), (0, 2, 3, 1), False),
        ((2, 1, 2, 3), (0, 2, 3, 1), True),  # one class
        ((1, 6, 1, 1), (1, 2, 3, 0), True),  # one item
    ],
)
def test_a_size_of_one_may_be_chance(shape, order, stays):
    model = chain(str(shape)[1:-1], order, [-1, 6])
    assert ("permute" in calls(model, x_of(*shape))) == stays


def test_a_chain_ends_with_its_module():
    model = chain("N, 6, 3, 4", (0, 2, 3, 1), [0, 12, 6], (0, 2, 1))
    for node, module in zip(model.graph.node, "aab", strict=True):
        node.name = f"/{module}/{node.op_type}"
    assert len(calls(model, x_of(2, 6, 3, 4))) == 3


def test_a_pytorch_module_keeps_the_steps_for_its_single_window():
    model = chain("N, 3, 3, 4", [0, 1, 3, 1, 3, 4], (0, 1, 3, 2, 4, 5), [0, 9, 4])
    for index, node in enumerate(model.graph.node):
        node.name = f"/attn/{node.op_type}_{index}"
    assert calls(model, x_of(2, 3, 3, 4)) == {"reshape": 2, "transpose": 1}
