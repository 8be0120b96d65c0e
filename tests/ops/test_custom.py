"""`register_op` and plugins: a user's function is printed into the generated file."""

import functools
import subprocess
import sys
import textwrap
from math import sqrt as root

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor
from torch.nn import functional

import onnx2fx
from onnx2fx import register_op
from onnx2fx.errors import UnsupportedError, UsageError
from onnx2fx.ops import registry
from tests.support import check, code_of, parse, randn, single

X = randn(2, 3)
GAINS = {"soft": 0.5}
GAINS["hard"] = 4.0
TABLE = torch.ones(3)
COUNT = 0


@pytest.fixture(autouse=True)
def forget_custom_ops():
    yield
    registry.CUSTOM.clear()


def acme(text, version=1):
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("acme", version))
    return model


def frob_of(shape="N,3", then=""):
    last = f"h = acme.Frob(x) {then}" if then else "y = acme.Frob(x)"
    return acme(f"g (float[{shape}] x) => (y) {{ {last} }}")


def squash(x: Tensor, times: int) -> Tensor:
    return squash(functional.softsign(x), times - 1) if times else x


def test_the_function_is_printed_with_all_that_it_names():
    offset = 0.25

    @onnx2fx.register_op(
        "Frob",
        domain="acme",
    )
    @torch.no_grad()
    def frob(x, y=None, *, mode="soft", repeats=(1,)):
        # The user's comment stays.
        x = squash(x, sum(repeats)) * GAINS[mode] / root(4) + offset
        return x if y is None else x + y

    model = acme("""g (float[N,3] x) => (a, b) {
        a = acme.Frob(x)  b = acme.Frob<mode="hard", repeats=[1,1]>(x, a) }""")
    x = torch.tensor(X)
    check(
        model,
        {"x": X},
        expected=[[frob(x), frob(x, frob(x), mode="hard", repeats=[2])]],
    )
    code = code_of(model)
    assert "# The user's comment stays." in code
    assert "@torch.no_grad()\ndef frob(" in code
    assert "register_op" not in code and "onnx2fx" not in code


def test_names_that_the_file_needs_are_left_to_it():
    def register(name, F):
        def abs(x):
            return x * F

        @register_op(name, domain="acme")
        def load(x):
            return abs(x)

    register("Double", 2)
    register("Triple", 3)
    model = acme("""g (float[N,3] x) => (a, b, c) {
        a = acme.Double(x)  b = acme.Triple(x)  c = Softplus(x) }""")
    check(model, {"x": X}, expected=[[2 * X, 3 * X, np.log1p(np.exp(X))]])


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_an_autograd_function_and_a_weight():
    @register_op("Frob", domain="acme")
    def frob(x, weight):
        return x * RoundThrough.apply(weight)

    model, feeds = single("Frob", X, randn(3), domain="acme", fixed=(1,))
    module = check(model, feeds, expected=[[X * randn(3).round()]])
    module(torch.ones(2, 3)).sum().backward()
    assert [p.grad.tolist() for p in module.parameters()] == [[2, 2, 2]]


def test_several_outputs_omitted_inputs_and_a_tensor_attribute():
    @register_op("Frob", domain="acme")
    def frob(x, scale=2.0, shift=None, *, picks):
        return x * scale + shift, x[:, picks].argmax(1)

    model = acme("""g (float[N,3] x) => (a, b, c) {
        a, i = acme.Frob<picks=int64[2]{2,0}>(x, "", x)  b = Add(i, i)
        c = acme.Frob<picks=int64[1]{1}>(x, x, x) }""")
    expected = [3 * X, 2 * X[:, [2, 0]].argmax(1), X * X + X]
    check(model, {"x": X}, expected=[expected])


def test_versions_and_overriding_a_built_in():
    @register_op("Frob", domain="acme", since=3)
    def new(x):
        return x + 3

    @register_op("Frob", domain="acme")
    def old(x):
        return x + 1

    @register_op("Add")
    def add(a, b):
        return torch.stack([a, b])

    text = """g (float[N,3] x) => (y, z) {
        y = acme.Frob(x)  s = Shape(x)  t = Add(s, s)  z = Shape(t) }"""
    for version, shift in (2, 1), (4, 3):
        check(acme(text, version), {"x": X}, expected=[[X + shift, np.int64([2, 2])]])


def squeezed(x):
    return x.squeeze()


def by_size(x):
    return x.sum(0) if x.shape[0] == 5 else x


def by_data(x):
    return x.long() if x.min() > 0 else x.long().flatten()


def selected(x):
    return x[x > 0]


def padded(x):
    return x.new_zeros(min(len(x), 3), 2)


@pytest.mark.parametrize("function", [squeezed, by_size, by_data, selected, padded])
@pytest.mark.parametrize("shape", ["N,3", ""])
def test_a_shape_that_can_vary_is_not_assumed(function, shape):
    register_op("Frob", domain="acme")(function)
    inputs = [randn(1, 3), randn(5, 3), abs(randn(2, 3))]
    sizes = [[np.int64(function(torch.tensor(x)).shape)] for x in inputs]
    model = frob_of(shape, then="a = Abs(h) y = Shape(a)")
    check(model, *({"x": x} for x in inputs), expected=sizes)


def test_a_shape_that_cannot_vary_is_known():
    @register_op("Frob", domain="acme")
    def frob(x):
        return torch.cat([x, x], dim=1).double()

    assert "y: float64[?, 6]" in code_of(frob_of())


def test_the_declared_type_serves_if_the_function_runs_on_no_stand_in():
    @register_op("Frob", domain="acme")
    def frob(x):
        return x.view(13).long()

    model = frob_of("N", then="y = Div(h, h)")
    stale = onnx.helper.make_tensor_value_info("h", onnx.TensorProto.INT64, [2, 2])
    model.graph.value_info.append(stale)
    check(model, {"x": np.full(13, 2, np.float32)}, expected=[[np.ones(13, np.int64)]])


def test_a_type_that_contradicts_the_model_warns(tmp_path):
    register_op("Frob", domain="acme")(by_data)
    model = acme("g (float[2] x) => (float[2] y) { y = acme.Frob(x) }")
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert "returns torch.int64" in warning


def uses_numpy(x):
    return x * np.pi


def imports_numpy(x):
    import numpy

    return x * numpy.pi


def uses_a_tensor(x):
    return x * TABLE


def counts(x):
    global COUNT
    COUNT += 1
    return x


def misspelt(x):
    return nothing(x)  # noqa: F821


def two_inputs(x, y):
    return x + y


def no_tensor(x):
    return 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (uses_numpy, "uses 'np': it is the module 'numpy'"),
        (imports_numpy, "imports 'numpy'"),
        (uses_a_tensor, "uses 'TABLE': it is a tensor"),
        (counts, "changes a variable outside it"),
        (misspelt, "uses 'nothing': it is not defined"),
        (lambda x: x, "lambda"),
        (functools.cache(squeezed), "wrapped by a call"),
        (two_inputs, "missing a required argument: 'y'"),
        (no_tensor, "no tensor for output 0"),
    ],
)
def test_what_cannot_be_printed_is_refused(function, message):
    register_op("Frob", domain="acme")(function)
    with pytest.raises((UnsupportedError, UsageError), match=message):
        code_of(frob_of())


def test_a_function_with_no_source_is_refused():
    scope = {}
    exec("def frob(x): return x", scope)
    register_op("Frob", domain="acme")(scope["frob"])
    with pytest.raises(UnsupportedError, match="put it in a file"):
        code_of(frob_of())


def test_attributes_stay_text():
    @register_op("Frob", domain="acme")
    def frob(x, **attributes):
        return x * len(attributes["note"])

    note = "'\"\n)"
    check(*single("Frob", X, domain="acme", note=note), expected=[[X * 4]])
    with pytest.raises(UnsupportedError, match="can't be a Python keyword"):
        code_of(single("Frob", X, domain="acme", **{"a=1, b": 2})[0])


def test_misuse_of_the_decorator():
    with pytest.raises(UsageError, match="takes a name"):
        register_op(squeezed)
    with pytest.raises(UsageError, match="written with `def`"):
        register_op("Frob")(torch.relu)


PLUGIN = """
    from onnx2fx import register_op

    GAIN = {gain}

    @register_op("Frob", domain="acme")
    def frob(x):
        return x * GAIN
"""


def test_a_plugin_is_loaded_again_once_it_is_edited(tmp_path):
    plugin = tmp_path / "ops.py"
    for gain in (2, 3, 2):
        plugin.write_text(textwrap.dedent(PLUGIN.format(gain=gain)))
        result = onnx2fx.convert(frob_of(), tmp_path / "out", plugin=plugin)
        assert f"GAIN = {gain}" in result.module_path.read_text()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.py", "FileNotFoundError"),
        ("no_such_module", "No module named"),
        ("broken.py", "ZeroDivisionError"),
    ],
)
def test_a_plugin_that_cannot_be_loaded(spec, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(UsageError, match=f"can't load plugin '{spec}' .*{message}"):
        onnx2fx.load(frob_of(), plugin=spec)


def test_workers_load_a_plugin_module(tmp_path, pytestconfig, monkeypatch):
    (tmp_path / "acme_ops.py").write_text(textwrap.dedent(PLUGIN.format(gain=2)))
    for name in "ab":
        onnx.save(frob_of(), tmp_path / f"{name}.onnx")
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    command = "convert a.onnx b.onnx -o out --jobs 2 --plugin acme_ops".split()
    subprocess.run(
        [sys.executable, "-Pm", "onnx2fx", *command], cwd=tmp_path, check=True
    )
    for name in "ab":
        assert "return x * GAIN" in (tmp_path / "out" / f"{name}.py").read_text()
