"""Builds small models, and checks their printed source against an oracle."""

import copy
import math

import numpy as np
import onnx
import onnxruntime
import torch
from torch import fx
from torch.utils._pytree import tree_map_only

import onnx2fx
from model_checks.fitness.devices import real_devices, tensors_in
from onnx2fx import pipeline
from onnx2fx.ir.dims import Sym
from onnx2fx.ir.notes import notes
from onnx2fx.options import Options
from onnx2fx.reader import read
from onnx2fx.reader.tensors import from_numpy


def parse(text, opset=18, **initializers):
    """A model from ONNX's text form, such as `g (float[N] x) => (y) { y = Abs(x) }`."""
    imports = f'"" : {opset}, "com.microsoft" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> {text}"
    )
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def single(
    op, *inputs, opset=18, domain="", outputs=1, fixed=(), shapes="static", **attrs
):
    """A model of one node, and its feeds. An input of None is omitted.

    The inputs at the `fixed` positions become initializers. The others are declared
    with `shapes`: "static", "symbolic" or "unranked".
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    node = onnx.helper.make_node(op, names, results, domain=domain, **attrs)
    graph = onnx.helper.make_graph(
        [node], op, [], [onnx.ValueInfoProto(name=n) for n in results]
    )
    feeds = {}
    for position, (name, value) in enumerate(zip(names, inputs, strict=True)):
        if value is None:
            continue
        array = np.asarray(value)
        if position in fixed:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            continue
        symbols = [f"{name}_{axis}" for axis in range(array.ndim)]
        shape = {"static": array.shape, "symbolic": symbols, "unranked": None}[shapes]
        elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, elem_type, shape))
        feeds[name] = array
    opsets = [onnx.helper.make_opsetid("", opset)]
    opsets += [onnx.helper.make_opsetid(domain, 1)] * bool(domain)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(
        shape, dtype=np.float32
    )


def code_of(model, **options):
    settings = Options(**options)
    return pipeline.translate(read(model, settings), "model.onnx", settings).code


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, feeds
    )


def to_torch(value):
    if isinstance(value, list):
        return [to_torch(item) for item in value]
    return (
        value
        if value is None or torch.is_tensor(value)
        else from_numpy(np.asarray(value))
    )


def arguments(model, feeds):
    return [to_torch(feeds[i.name]) for i in model.graph.input if i.name in feeds]


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    """Compare a module's result with a list of outputs: values, dtypes and shapes."""
    got = list(got) if isinstance(got, tuple) else [got]
    assert len(got) == len(expected)
    for actual, wanted in zip(got, to_torch(list(expected)), strict=True):
        if isinstance(wanted, list):
            assert isinstance(actual, list)
            assert_same(tuple(actual), wanted, rtol, atol)
        elif wanted is None:
            assert actual is None
        else:
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.is_floating_point or wanted.dtype.is_complex:
                wide = torch.complex128 if wanted.dtype.is_complex else torch.float64
                torch.testing.assert_close(
                    actual.to(wide),
                    wanted.to(wide),
                    rtol=rtol,
                    atol=atol,
                    equal_nan=True,
                )
            else:
                np.testing.assert_array_equal(actual.numpy(), wanted.numpy())


def check(model, *all_feeds, expected=None, rtol=1e-4, atol=1e-5, **options):
    """Check the printed source and `to_fx` on each of the feeds; return the module.

    The oracle is onnxruntime, unless `expected` gives the outputs for each feed. Also
    checks that no input is changed, that all inferred dtypes and sizes are true, and
    the result on any GPU that is present.
    """
    module, graph = onnx2fx.load(model, **options), onnx2fx.to_fx(model, **options)
    for index, feeds in enumerate(all_feeds):
        wanted = run_onnxruntime(model, feeds) if expected is None else expected[index]
        inputs = arguments(model, feeds)
        with torch.no_grad():
            assert_same(module(*inputs), wanted, rtol, atol)
            assert_same(graph(*inputs), wanted, rtol, atol)
            assert_same(InferenceChecker(graph).run(*inputs), wanted, rtol, atol)
        assert_same(tuple(inputs), arguments(model, feeds), 0, 0)
        for device in real_devices():
            has_float64 = any(t.dtype == torch.float64 for t in tensors_in(inputs))
            if device != "mps" or not has_float64:
                assert_same(run_on(device, module, inputs), wanted, rtol, atol)
    return module


@torch.no_grad()
def run_on(device, module, inputs):
    """The result of a copy of `module` on `device`, brought back to the CPU."""
    moved = tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    got = copy.deepcopy(module).to(device)(*moved)
    if tensors_in((inputs, module.state_dict())):
        assert all(y.device.type == device for y in tensors_in(got))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, got)


class InferenceChecker(fx.Interpreter):
    """Runs an FX graph, and holds each value against what was inferred of it."""

    def __init__(self, module):
        super().__init__(module)
        self.sizes = {}

    def run_node(self, node):
        value = super().run_node(node)
        info = notes(node).type
        if info and info.host and info.value is not None:
            self.check_size(info.value, value)
        elif info and info.is_tensor and torch.is_tensor(value):
            assert info.dtype in (None, value.dtype)
            if info.shape is not None:
                assert len(info.shape) == value.ndim
                for dim, size in zip(info.shape, value.shape, strict=True):
                    self.check_size(dim, size)
        return value

    def check_size(self, dim, size):
        if not isinstance(dim, Sym):
            assert dim == size
        elif dim.atom:
            assert self.sizes.setdefault(dim.atom, size) == size >= dim.atom.low
        elif all(atom in self.sizes for atoms, _ in dim.terms for atom in atoms):
            terms = (
                c * math.prod(map(self.sizes.get, atoms)) for atoms, c in dim.terms
            )
            assert sum(terms) == size
