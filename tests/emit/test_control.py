"""How control flow reads, and that reusing variables never changes what it computes."""

import itertools
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import check, code_of, parse, randn

STEP = "int64 i, bool go"
PRINTED = {
    "one-sided if": (
        """g (float[3] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Identity(x) },
                   else_branch = e () => (b) { b = Sin(x) }> }""",
        """
        if not c:
            x = torch.sin(x)
        return x
        """,
    ),
    "elif": (
        """g (float[3] x, bool c, bool d) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Sin(x) }, else_branch = e () => (b) {
            b = If(d) <then_branch = t () => (p) { p = Cos(x) },
                       else_branch = e () => (q) { q = Neg(x) }> }> }""",
        """
        if c:
            x = torch.sin(x)
        elif d:
            x = torch.cos(x)
        else:
            x = -x
        return x
        """,
    ),
    "unused result": (
        """g (float[3] x, bool c) => (y) {
        y, z = If(c) <then_branch = t () => (a, p) {
            a = Sin(x) q = Exp(x) p = Mul(q, q) },
                      else_branch = e () => (b, r) { b = Cos(x) r = Neg(x) }> }""",
        """
        if c:
            x = torch.sin(x)
        else:
            x = torch.cos(x)
        return x
        """,
    ),
    "for": (
        f"""g (float[3] x) => (y) {{
        n = Constant<value_int=4>()  c = Constant<value=bool{{1}}>()
        y, z = Loop(n, c, x, x) <body = b ({STEP}, float[3] v, float[3] u)
            => (more, w, t) {{ more = Identity(go)  w = Sin(v)  t = Add(u, v) }}> }}""",
        """
        for _ in range(4):
            x = torch.sin(x)
        return x
        """,
    ),
    "swap": (
        f"""g (float[3] x, float[3] h) => (y, z) {{
        n = Constant<value_int=4>()
        y, z = Loop(n, "", x, h) <body = b ({STEP}, float[3] v, float[3] u)
            => (more, w, t) {{
            more = Identity(go)  w = Identity(u)  t = Add(u, v) }}> }}""",
        """
        for _ in range(4):
            x, h = h, h + x
        return x, h
        """,
    ),
    "while": (
        f"""g (float x, float limit) => (y) {{
        c = Less(x, limit)
        y = Loop("", c, x) <body = b ({STEP}, float v) => (more, w) {{
            w = Exp(v)  more = Less(w, limit) }}> }}""",
        """
        while x < limit:
            x = torch.exp(x)
        return x
        """,
    ),
    "break": (
        f"""g (float x, float limit) => (y) {{
        n = Constant<value_int=4>()  c = Constant<value=bool{{1}}>()
        y = Loop(n, c, x) <body = b ({STEP}, float v) => (more, w) {{
            w = Exp(v)  done = Greater(w, limit)  more = Not(done) }}> }}""",
        """
        for _ in range(4):
            x = torch.exp(x)
            if x > limit:
                break
        return x
        """,
    ),
    "scan": (
        """g (float[3] h, float[5,3] x) => (ys) {
        t, ys = Scan(h, x) <num_scan_inputs=1, body = f (float[3] v, float[3] p)
            => (w, y) {
            s = Add(v, p)  w = Tanh(s)  y = Identity(w) }> }""",
        """
        states = []
        for i in range(5):
            h = torch.tanh(h + x[i])
            states.append(h)
        return torch.stack(states)
        """,
    ),
    "condition that stays true": (
        f"""g (float[3] x, bool c) => (y) {{
        n = Constant<value_int=4>()
        y = Loop(n, c, x) <body = b ({STEP}, float[3] v) => (more, w) {{
            more = Identity(go)  w = Sin(v) }}> }}""",
        """
        for _ in range(4 if c else 0):
            x = torch.sin(x)
        return x
        """,
    ),
    "map": (
        """g (float[5,3] x) => (ys) {
        ys = Scan(x) <num_scan_inputs=1, body = f (float[3] p) => (y) {
            y = Sin(p) }> }""",
        """
        outputs = [torch.sin(x[i]) for i in range(5)]
        return torch.stack(outputs)
        """,
    ),
    "optional": (
        """g (float[3] x, optional(float[3]) bias) => (y) {
        c = OptionalHasElement(bias)
        y = If(c) <then_branch = t () => (a) {
            b = OptionalGetElement(bias) a = Add(x, b) },
                   else_branch = e () => (r) { r = Identity(x) }> }""",
        """
        if bias is not None:
            x = x + bias
        return x
        """,
    ),
}


@pytest.mark.parametrize("name", PRINTED)
def test_reads_as_written_by_hand(name):
    text, expected = PRINTED[name]
    model, code = parse(text), code_of(parse(text))
    body = code.partition("def forward")[2].partition(":\n")[2].partition("\n\n\n")[0]
    assert textwrap.dedent(body) == textwrap.dedent(expected).strip()
    for flags in itertools.product([True, False], repeat=2):
        values = {"c": np.array(flags[0]), "d": np.array(flags[1])}
        values |= {"limit": np.array(5, np.float32), "bias": randn(3, seed=1)}
        feeds = {}
        for seed, port in enumerate(model.graph.input):
            shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
            feeds[port.name] = values.get(port.name, np.array(randn(*shape, seed=seed)))
        check(model, feeds)


class Program:
    """Draws nested control flow whose values are shared, swapped and dropped."""

    def __init__(self, draw):
        self.draw, self.numbers = draw, itertools.count()

    def pick(self, options):
        return self.draw(st.sampled_from(options[::-1]))

    def names(self, count):
        return [f"v{next(self.numbers)}" for _ in range(count)]

    def block(self, scope, depth):
        lines = []
        for _ in range(self.draw(st.integers(0, 3))):
            kinds = [self.loop, self.branch] * (depth > 0) + [self.arithmetic]
            line, defined = self.pick(kinds)(scope, depth - 1)
            lines.append(line)
            scope = scope + defined
        return "\n".join(lines), scope

    def returning(self, scope, count):
        names = self.names(count)
        lines = [f"{name} = Identity({self.pick(scope)})" for name in names]
        return "\n".join(lines), ", ".join(f"float[2] {name}" for name in names)

    def test(self, scope):
        total, flag = self.names(2)
        comparison = self.pick(["Less", "Greater"])
        line = f"{total} = ReduceSum<keepdims=0>({self.pick(scope)})"
        return f"{line} {flag} = {comparison}({total}, level)", flag

    def arithmetic(self, scope, _):
        a, b = self.names(2)
        operands = f"{self.pick(scope)}, {self.pick(scope)}"
        return f"{a} = Sub({operands}) {b} = Cos({a})", [a, b]

    def branch(self, scope, depth):
        names, arms = self.names(self.draw(st.integers(1, 3))), []
        for arm in ("then", "else"):
            lines, inner = self.block(scope, depth)
            copies, outputs = self.returning(inner, len(names))
            arms.append(f"{arm}_branch = g () => ({outputs}) {{ {lines} {copies} }}")
        test, flag = self.test(scope)
        return f"{test} {', '.join(names)} = If({flag}) <{', '.join(arms)}>", names

    def loop(self, scope, depth):
        names = self.names(self.draw(st.integers(1, 3)))
        states = self.names(len(names))
        trip, go, more, number, shifted, gathered, total, size = self.names(8)
        lines = f"{number} = Cast<to=1>({trip}) {shifted} = Add({states[0]}, {number})"
        rest, inner = self.block([*scope, shifted, *states], depth)
        copies, outputs = self.returning(inner, len(names) + 1)
        test, flag = self.test(inner)
        before, start = self.test(scope)
        test += f" {more} = Identity({self.pick([flag, start, go])})"
        before += f" {size} = Size({self.pick(scope)})"
        arguments = [self.pick([size, "n", "three"]), self.pick([start, "yes"])]
        arguments += [self.pick(scope) for _ in names]
        parameters = ", ".join(f"float[2] {name}" for name in states)
        return (
            f"""{before} {", ".join(names)}, {gathered} = Loop({", ".join(arguments)})
            <body = g (int64 {trip}, bool {go}, {parameters})
                => (bool {more}, {outputs})
            {{ {lines} {rest} {copies} {test} }}>
            {total} = ReduceSum<keepdims=0>({gathered}, first)""",
            [total, *names],
        )


@st.composite
def programs(draw):
    program = Program(draw)
    line, defined = program.pick([program.loop, program.branch])(["x", "h"], 1)
    lines, scope = program.block(["x", "h", *defined], 2)
    copies, outputs = program.returning(scope, draw(st.integers(1, 3)))
    return f"""g (float[2] x, float[2] h, int64 n) => ({outputs}) {{
        three = Constant<value_int=3>()  yes = Constant<value=bool{{1}}>()
        level = Constant<value_float=0.3>()  first = Constant<value_ints=[0]>()
        {line} {lines} {copies} }}"""


@given(programs())
def test_random_programs(text):
    feeds = [
        {"x": randn(2, seed=n), "h": randn(2, seed=9 + n), "n": np.array(n % 4)}
        for n in range(6)
    ]
    check(parse(text), *feeds, atol=1e-3)
