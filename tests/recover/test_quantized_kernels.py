"""The private kernels of the quantised layers agree with the portable paths."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

from onnx2fx.emit.helpers import Helpers
from onnx2fx.runtime import dynamic_layers
from onnx2fx.runtime.dynamic_layers import DynamicLinear
from onnx2fx.runtime.packed_layers import PackedEmbedding, PackedLinear
from onnx2fx.runtime.packing import unpack_weight
from onnx2fx.runtime.quantization import dynamic_linear

LOOKUP = "embedding_bag_4bit"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def filled(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.1, 0.1)
        else:
            tensor.random_(torch.iinfo(tensor.dtype).min, None)
    return layer


def operators(function, *inputs):
    with torch.profiler.profile() as trace:
        function(*inputs)
    return " ".join(event.name for event in trace.events())


def unpacked(layer, x):
    weight = unpack_weight(
        layer.weight,
        layer.scale,
        layer.zero_point,
        shape=(layer.out_features, layer.in_features),
        bits=layer.bits,
        block_size=layer.block_size,
    )
    return F.linear(x, weight, layer.bias)


@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_both_int8_products_are_exact(dtype, per_channel, vnni, monkeypatch):
    # Without VNNI the private kernel is slow, but it is there.
    monkeypatch.setattr(dynamic_layers, "VNNI", vnni)
    sizes = [(1, 1), (1, 5), (7, 1), (33, 18), (1100, 40)]
    for (inputs, outputs), batch in itertools.product(sizes, [(), (0,), (1,), (3, 6)]):
        layer = DynamicLinear(
            inputs, outputs, weight_dtype=dtype, per_channel=per_channel
        )
        weight = filled(layer).weight, layer.scale, layer.zero_point
        noise = torch.randn(*batch, inputs)
        if outputs == 18:  # symmetric
            layer.zero_point.fill_(128 if dtype == torch.uint8 else 0)
        for x in (noise, noise.abs() + 9, -noise.abs(), noise * 0):
            assert torch.equal(layer(x), dynamic_linear(x, *weight) + layer.bias)
    assert ("_int_mm" in operators(layer, x)) == vnni


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_packed_layer_agrees_with_its_unpacked_weight(bits, symmetric):
    sizes = [(16, 2, 16), (96, 70, 32), (256, 34, 128), (40, 6, 32), (64, 5, 32)]
    batches = [(), (0,), (1, 1), (3,), (2, 9)]
    for (inputs, outputs, block), batch in itertools.product(sizes, batches):
        layer = PackedLinear(
            inputs, outputs, bits=bits, block_size=block, symmetric=symmetric
        )
        x = torch.randn(*batch, 2 * inputs)[..., ::2]
        wanted = unpacked(filled(layer), x)
        torch.testing.assert_close(layer(x), wanted, rtol=1e-5, atol=2e-5)


def test_only_a_few_tokens_that_need_no_gradient_are_looked_up():
    layer = filled(PackedLinear(64, 8))
    keys = list(layer.state_dict())
    assert LOOKUP in operators(layer, torch.randn(1, 1, 64))
    assert LOOKUP not in operators(layer, torch.randn(1, 9, 64))
    assert LOOKUP not in operators(layer, torch.randn(1, 64, requires_grad=True))
    assert list(layer.state_dict()) == keys


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lookup_follows_the_weights(mode):
    with mode():
        layer, x = filled(PackedLinear(64, 8, symmetric=False)), torch.randn(1, 64)
        for assign in (False, True, True):
            layer(x)
            other = filled(PackedLinear(64, 8, symmetric=False))
            layer.load_state_dict(other.state_dict(), assign=assign)
            torch.testing.assert_close(copy.deepcopy(layer)(x), unpacked(other, x))
            torch.testing.assert_close(layer(x), unpacked(other, x))
        for tensor in layer.buffers():
            tensor[0] += 1
            torch.testing.assert_close(layer(x), unpacked(layer, x))


def test_a_copy_takes_no_transposed_weight_along():
    layer = filled(PackedLinear(64, 8))
    size = len(pickle.dumps(layer))
    layer(torch.randn(1, 64))
    assert len(pickle.dumps(layer)) == size
    # Its key is an address, which another weight can get once this one is freed.
    assert layer.kept and not copy.deepcopy(layer).kept


def test_a_layer_is_printed_without_hints_for_our_type_checker():
    helpers = Helpers()
    helpers.add(PackedLinear)
    assert "type: ignore" not in helpers.sources["PackedLinear"]


def test_one_token_follows_autocast_and_has_a_forward_derivative():
    layer = filled(PackedLinear(64, 8, bias=False))
    x, step = torch.randn(2, 1, 64)
    _, slope = torch.func.jvp(layer, (x,), (step,))
    torch.testing.assert_close(slope, unpacked(layer, step))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_packed_table_takes_indices_in_any_layout(bits):
    table = filled(PackedEmbedding(9, 32, bits=bits, block_size=16, symmetric=False))
    indices = torch.randint(9, (3, 4)).T
    assert torch.equal(table(indices), table(indices.contiguous()))


def test_a_lookup_refuses_rows_of_another_width():
    with pytest.raises(RuntimeError):
        PackedLinear(64, 8)(torch.randn(1, 32))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("kind", [DynamicLinear, PackedLinear])
def test_a_recorded_layer_is_portable_and_takes_any_batch(kind):
    layer, x = filled(kind(64, 8)), torch.randn(7, 64)
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(layer, (x[:2],), dynamic_shapes=shapes).module()
    # torch 2.16 has no public tracer any more.
    traced = [torch.jit.trace(layer, x[:1])] if hasattr(torch.jit, "trace") else []
    for recorded in (exported, *traced):
        torch.testing.assert_close(recorded(x), layer(x))
        used = operators(recorded, x[:1])
        assert LOOKUP not in used and "_int_mm" not in used


@pytest.mark.parametrize("kind", [DynamicLinear, PackedLinear])
def test_the_choice_of_kernel_breaks_no_graph(kind, monkeypatch):
    monkeypatch.setattr(dynamic_layers, "VNNI", True)
    torch.compiler.reset()
    layer = filled(kind(64, 8))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (1, 5):
        x = torch.randn(rows, 64)
        torch.testing.assert_close(compiled(x), layer(x))
    assert ("_int_mm" in operators(compiled, x)) == (kind is DynamicLinear)


def test_a_dynamic_layers_bias_trains():
    layer = filled(DynamicLinear(8, 3))
    layer(torch.randn(5, 8)).sum().backward()
    assert layer.bias.grad.tolist() == [5, 5, 5]


def test_a_dynamic_layer_refuses_rows_of_another_width():
    with pytest.raises(RuntimeError):
        DynamicLinear(64, 8)(torch.randn(2, 32))
