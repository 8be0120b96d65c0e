"""`onnx2fx.verify` passes what is right, and names the node that is wrong."""

import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import onnx2fx
from onnx2fx.compare import Tolerance
from onnx2fx.errors import UsageError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import registry
from onnx2fx.verification import trace
from tests.support import parse, randn, single


def chain():
    return parse(
        """g (float[batch, 8] x) => (float[batch, 8] y) {
            ["first"] a = MatMul(x, w)
            ["squash"] b = Tanh(a)
            ["wave"] c = Cos(b)
            ["last"] y = Sigmoid(c)
        }""",
        w=randn(8, 8),
    )


def chaotic():
    """The sine of a huge number: its last bit decides the result."""
    return parse(
        """g (float[4, 64] x) => (float[4, 64] y) {
            ["squash"] a = Tanh(x)
            ["grow"] b = Mul(a, gain)
            ["wave"] c = Sin(b)
            ["last"] y = Sigmoid(c)
        }""",
        gain=np.float32(1e6),
    )


def test_a_loop_may_drift_on_longer_inputs_but_must_agree_on_the_first(tmp_path):
    model = parse(
        """g (float[4, n] x) => (float[4, n] y) {
            size = Shape <start = 1> (x)  extra = Sub(size, eleven)
            cubed = Pow(extra, three)  trips = Squeeze(cubed)
            y = Loop(trips, "", x) <body = step (int64 i, bool on, float[4, n] h) => (
                bool more, float[4, n] new
            ) { more = Identity(on)  wide = Mul(h, gain)  new = Sin(wide) }>
        }""",
        eleven=np.int64([11]),
        three=np.int64([3]),
        gain=np.float32(9),
    )
    assert onnx2fx.verify(model).ok
    assert not onnx2fx.verify(model, inputs={"x": randn(4, 17)}).ok
    assert not onnx2fx.verify(model, module=edited(model, tmp_path, "sin", "cos")).ok


@pytest.fixture
def plant(monkeypatch):
    def plant(op, wrong):
        def lowering(x: Tensor):
            return wrong(x)

        monkeypatch.setitem(
            registry.LOWERINGS, ("", op), [registry.Lowering(lowering, since=1)]
        )

    return plant


def edited(model, folder, old, new, **options):
    path = onnx2fx.convert(model, folder, **options).module_path
    code = path.read_text()
    assert old in code
    path.write_text("# Edited.\n\n" + code.replace(old, new))
    return path


def line_at(divergence, path):
    number = int(divergence.location.split("line ")[1].split(":")[0])
    return path.read_text().splitlines()[number - 1]


def test_a_right_conversion_passes_and_the_proto_is_untouched():
    model = chain()
    report = onnx2fx.verify(model)
    assert report.ok is True
    assert not report.node_by_node
    assert [(o.name, o.error < 1e-5) for o in report.outputs] == [("y", True)]
    assert report.first_divergence is None
    assert model == chain()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: call(torch.sinh, x),
        lambda x: x,
        lambda x: call(torch.cos, x) * 1.01,
        lambda x: call(torch.cos, x)[:, :4],
        lambda x: call(torch.cos, x).double(),
        lambda x: call(torch.log, x),
        lambda x: call(torch.linalg.cholesky, x),
    ],
    ids=["other op", "dropped", "slightly", "shape", "dtype", "nan", "raises"],
)
def test_a_wrong_lowering_fails_and_is_named(plant, wrong):
    plant("Cos", wrong)
    report = onnx2fx.verify(chain())
    assert report.ok is False
    assert (report.first_divergence.node, report.first_divergence.op) == ("wave", "Cos")
    assert "forward, line" in report.first_divergence.location
    assert "'wave'" in str(report)


def test_the_first_of_two_faults_is_named_with_its_line(plant):
    plant("Cos", lambda x: call(torch.sinh, x))
    plant("Tanh", lambda x: call(torch.atan, x))
    divergence = onnx2fx.verify(chain()).first_divergence
    assert divergence.node == "squash"
    assert "torch.atan(" in divergence.location


def test_a_fault_in_a_local_function_is_named(plant):
    plant("Cos", lambda x: call(torch.sinh, x))
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[3] x) => (float[3] y) { a = local.Block(x)  y = Tanh(a) }
        <domain: "local", opset_import: ["" : 18]>
        Block (p) => (q) {
            k = Constant <value_float = 2.0> ()
            r = Mul(p, k)  ["inner"] s = Cos(r)  q = Sigmoid(s)
        }""")
    assert onnx2fx.verify(model).first_divergence.node == "inner"


@pytest.mark.parametrize("flat", [False, True])
def test_an_edit_is_found_at_its_line_in_the_edited_file(tmp_path, flat):
    path = edited(chain(), tmp_path, "torch.cos(", "torch.sin(", flat=flat)
    divergence = onnx2fx.verify(chain(), module=path).first_divergence
    assert divergence.node == "wave"
    assert "torch.sin(" in line_at(divergence, path)


def test_a_harmless_edit_passes(tmp_path):
    path = edited(chain(), tmp_path, "torch.tanh(", "torch.Tensor.tanh(")
    assert onnx2fx.verify(chain(), module=path).ok


def test_changed_weights_are_found(tmp_path):
    result = onnx2fx.convert(chain(), tmp_path)
    weights = {name: w + 0.01 for name, w in load_file(result.weights_path).items()}
    save_file(weights, result.weights_path)
    report = onnx2fx.verify(chain(), module=result.module_path)
    assert report.first_divergence.node == "first"


def test_a_crash_is_reported_with_its_line(tmp_path):
    path = edited(chain(), tmp_path, "torch.cos(", "torch.coz(")
    report = onnx2fx.verify(chain(), module=path)
    assert report.ok is False
    assert "AttributeError" in report.notes[0]
    assert "torch.coz(" in report.notes[0]
    assert report.first_divergence is None


def test_a_file_that_cannot_be_imported_is_an_error(tmp_path):
    path = edited(chain(), tmp_path, "import torch\n", "import torch torch\n")
    with pytest.raises(onnx2fx.Error, match="SyntaxError"):
        onnx2fx.verify(chain(), module=path)


def test_amplified_rounding_is_judged_node_by_node():
    report = onnx2fx.verify(chaotic())
    assert report.outputs[0].error > 1e-3
    assert report.ok and report.node_by_node


def test_a_wrong_lowering_fails_in_a_model_that_amplifies(plant):
    plant("Sin", lambda x: call(torch.cos, x))
    report = onnx2fx.verify(chaotic())
    assert report.ok is False
    assert report.first_divergence.node == "wave"


@pytest.mark.parametrize(
    ("old", "new", "node"),
    [
        ("torch.sin(", "torch.cos(", "wave"),
        ("torch.tanh(", "1.001 * torch.tanh(", "grow"),
        ("torch.sigmoid(", "1.001 * torch.sigmoid(", "last"),
    ],
)
def test_node_by_node_never_excuses_an_edit(tmp_path, old, new, node):
    report = onnx2fx.verify(chaotic(), module=edited(chaotic(), tmp_path, old, new))
    assert report.ok is False
    assert report.first_divergence.node == node


def test_small_errors_that_add_up_are_not_called_rounding(plant):
    plant("Atan", lambda x: call(torch.atan, x) * 1.00008)
    steps = " ".join(f"a{i} = Atan(x{i}) x{i + 1} = Tan(a{i})" for i in range(4))
    report = onnx2fx.verify(parse(f"g (float[4] x0) => (float[4] x4) {{ {steps} }}"))
    assert report.ok is False
    assert "add up" in report.notes[0]


def test_a_nan_is_never_called_rounding(plant):
    plant("Tanh", lambda x: call(torch.tanh, x) * 1.000001)
    model = parse("g (float[9] x) => (y) { a = Tanh(x)  y = Acos(a) }")
    report = onnx2fx.verify(model, inputs={"x": np.arange(9.0) * 4})
    assert report.ok is False
    assert "NaN" in report.notes[0]


def test_a_flipped_quantisation_step_is_rounding():
    model = parse("""g (float[400, 500] x) => (y) {
        a = Tanh(x)  b = Sigmoid(a)
        q, scale, zero = DynamicQuantizeLinear(b)
        y = DequantizeLinear(q, scale, zero)
    }""")
    report = onnx2fx.verify(model)
    assert report.ok and report.node_by_node


def test_a_flipped_step_inside_a_quantised_lstm_is_rounding():
    random = np.random.default_rng(0)
    w, r = (random.integers(-60, 60, (1, n, 256), np.int8) for n in (8, 64))
    model = parse(
        """g (float[300, 16, 8] x) => (y) {
            y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 64>
                (x, w, r, , , , , , scale, zero, scale, zero)
        }""",
        w=w,
        r=r,
        scale=np.float32([0.004]),
        zero=np.int8([0]),
    )
    x = np.random.default_rng(0).standard_normal((300, 16, 8))
    report = onnx2fx.verify(model, inputs={"x": x})
    assert report.ok and report.node_by_node


def test_values_over_the_memory_budget_go_through_files(plant, monkeypatch):
    monkeypatch.setattr(trace, "MEMORY_BUDGET", 2000)
    assert onnx2fx.verify(chaotic()).node_by_node
    plant("Sin", lambda x: call(torch.cos, x))
    assert onnx2fx.verify(chaotic()).first_divergence.node == "wave"


NOISY = """g (float[9] x, float[1] amount) => (y) {
    ["wave"] a = Cos(x)  ["draw"] n = RandomNormalLike(a)
    m = Mul(n, amount)  y = Add(a, m)
}"""


def test_a_random_model_is_neither_passed_nor_failed():
    report = onnx2fx.verify(parse(NOISY))
    assert (report.status, report.ok, report.first_divergence) == ("random", None, None)
    assert "'draw'" in report.notes[0]


def test_the_tail_of_a_gelu_is_no_fault_although_it_has_few_digits():
    model = parse(
        """g (float[999] x) => (y) <float root = {1.4142135}, float one = {1},
            float half = {0.5}> {
            a = Div(x, root)  e = Erf(a)  b = Add(e, one)  c = Mul(x, b)
            gelu = Mul(c, half)  n = RandomNormalLike(x)  y = Add(gelu, n)
        }"""
    )
    assert (
        onnx2fx.verify(model, inputs={"x": np.linspace(-6, -3, 999)}).status == "random"
    )


def test_noise_that_is_switched_off_is_compared():
    assert onnx2fx.verify(parse(NOISY), inputs={"amount": [0.0]}).ok
    model = parse(NOISY.replace("y = Add(a, m)", 'b = Add(a, m) ["end"] y = Tanh(b)'))
    assert onnx2fx.verify(model, inputs={"amount": [0.0]}, rtol=0).status != "random"


def test_a_fault_beside_a_random_op_still_fails(plant):
    plant("Cos", lambda x: call(torch.sinh, x))
    assert onnx2fx.verify(parse(NOISY)).first_divergence.node == "wave"


@pytest.mark.parametrize("budget", [10**9, 20])
def test_a_fault_after_a_random_op_still_fails(plant, monkeypatch, budget):
    monkeypatch.setattr(trace, "MEMORY_BUDGET", budget)
    model = parse("""g (float[9] x) => (y) {
        n = RandomNormalLike(x)  a = Tanh(n)  ["wave"] y = Cos(a)
    }""")
    assert onnx2fx.verify(model).status == "random"
    plant("Cos", lambda x: call(torch.sinh, x))
    assert onnx2fx.verify(model).first_divergence.node == "wave"


def test_external_data_is_read_through_links(tmp_path, plant):
    """The layout of the Hugging Face cache. Files over 2 GB take the same route."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    external = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
    onnx.save(chain(), blobs / "1", **external)
    (blobs / "w").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to(blobs / "1")
    (snapshot / "w").symlink_to(blobs / "2")
    assert onnx2fx.verify(snapshot / "model.onnx").ok
    plant("Cos", lambda x: call(torch.sinh, x))
    assert onnx2fx.verify(snapshot / "model.onnx").first_divergence.node == "wave"


def test_large_embedded_weights_reach_onnxruntime(tmp_path):
    model, _ = single("MatMul", randn(2, 64), randn(64, 64), fixed=[1])
    onnx.save(model, tmp_path / "model.onnx")
    assert onnx2fx.verify(tmp_path / "model.onnx").ok


def test_sequences_are_made_and_compared():
    model = parse("""g (seq(float[3]) xs, float[3] x) => (seq(float[3]) ys) {
        ys = SequenceInsert(xs, x)
    }""")
    assert onnx2fx.verify(model).ok


def test_the_tolerance_can_be_set(plant):
    plant("Sigmoid", lambda x: call(torch.sigmoid, x) * 1.001)
    assert not onnx2fx.verify(chain()).ok
    assert onnx2fx.verify(chain(), rtol=2e-3).ok
    assert onnx2fx.verify(chain(), atol=2e-3).ok


def test_half_precision_has_a_wider_default():
    model, _ = single("Softmax", randn(4, 50).astype(np.float16))
    report = onnx2fx.verify(model)
    assert (report.ok, report.rtol) == (True, 1e-2)


@pytest.mark.parametrize(
    ("got", "wanted", "ok"),
    [
        ([1.0, -3e38], [2.0, -3e38], False),  # a mask fill is not the scale
        ([1.0, -1.00001e9], [1.0, -1e9], True),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], True),
        ([torch.nan], [1.0], False),
        ([1.0], [torch.nan], False),
        ([1.0], [torch.inf], False),
        ([-torch.inf], [torch.inf], False),
        ([2**60], [2**60 + 1], False),
        ([True], [False], False),
        ([1e-9], [2e-9], False),
        ([], [], True),
    ],
)
def test_special_values(got, wanted, ok):
    output = Tolerance(1e-4, 0).compare(torch.tensor(got), torch.tensor(wanted))
    assert output.ok is ok


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rtol": -1}, "not negative"),
        ({"device": "abacus"}, "can't use the device 'abacus'"),
        ({"module": "absent.py"}, "no file absent.py"),
        ({"flta": True}, "unknown option 'flta'"),
    ],
)
def test_wrong_arguments(keywords, message):
    with pytest.raises(UsageError, match=message):
        onnx2fx.verify(chain(), **keywords)


def test_it_says_how_to_install_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnx2fx.Error, match="pip install onnxruntime"):
        onnx2fx.verify(chain())


def test_a_failure_says_if_the_module_is_of_another_file(tmp_path):
    source, other = tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(chain(), source)
    path = edited(source, tmp_path, "torch.cos", "torch.sin")
    report = onnx2fx.verify(source, module=path)
    assert report.ok is False and "another file" not in str(report)
    onnx.save(chain(), other)
    assert "generated from another file" in str(onnx2fx.verify(other, module=path))


def test_a_module_must_be_given_by_its_path():
    with pytest.raises(UsageError, match="file's path, not Model"):
        onnx2fx.verify(chain(), module=onnx2fx.load(chain()))
