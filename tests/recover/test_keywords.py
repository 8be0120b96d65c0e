"""`Model`'s keywords. The oracle is the original model, built at other sizes."""

import inspect
import runpy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx2fx
from onnx2fx import pipeline
from onnx2fx.ir.formulas import sizes_of
from onnx2fx.options import Options
from onnx2fx.reader import read
from tests.recover.exports import EXPORTERS, export, without_names
from tests.support import code_of, parse, randn

ROOT_OF_6 = np.float32(6**0.5)
TEXT = {0: "batch", 1: "length"}


def keywords(model, **options):
    parameters = inspect.signature(type(onnx2fx.load(model, **options))).parameters
    offered = [each for each in parameters.values() if each.kind is each.KEYWORD_ONLY]
    return {each.name: each.default for each in offered}


def assert_builds(model, original, x, **sizes):
    """With the weights of the `original`, it must give that one's result."""
    built = type(onnx2fx.load(model))(**sizes).eval()
    built.load_state_dict(original.state_dict())
    torch.testing.assert_close(built(x), original.eval()(x), atol=1e-4, rtol=1e-4)


class Classifier(nn.Module):
    """Its hidden widths equal its classes and its channels, for no reason."""

    def __init__(self, in_channels=3, num_classes=6):
        super().__init__()
        self.depthwise = nn.Conv2d(in_channels, in_channels, 3, groups=in_channels)
        self.conv = nn.Conv2d(in_channels, 3, 3)
        self.fc1, self.fc2 = nn.Linear(48, 6), nn.Linear(6, num_classes)

    def forward(self, x):
        x = self.conv(self.depthwise(x).relu()).flatten(1)
        return self.fc2(self.fc1(x).relu())


@pytest.fixture(scope="module")
def classifier():
    return export(Classifier(), torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(("channels", "classes"), [(3, 1), (1, 3), (5, 11)])
def test_a_classifier_takes_other_classes_and_channels(classifier, channels, classes):
    assert keywords(classifier) == {"in_channels": 3, "num_classes": 6}
    x, original = torch.randn(2, channels, 8, 8), Classifier(channels, classes)
    assert_builds(classifier, original, x, in_channels=channels, num_classes=classes)


def per_pixel(in_channels=3, num_classes=5, scale=2):
    return nn.Sequential(
        nn.Conv2d(in_channels, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, num_classes, 1),
        nn.Upsample(scale_factor=scale, mode="bilinear"),
    )


def test_a_segmenter_takes_other_classes():
    x = torch.randn(1, 3, 8, 8)
    assert_builds(export(per_pixel(), x), per_pixel(3, 9), x, num_classes=9)


@pytest.mark.parametrize("net", [per_pixel(3, 3), per_pixel(3, 1), per_pixel(scale=4)])
def test_colours_depths_and_maps_of_another_size_are_no_classes(net):
    assert "num_classes" not in keywords(export(net, torch.randn(1, 3, 8, 8)))


def test_names_and_classes_play_no_part(classifier):
    nameless = without_names(export(Classifier(), torch.randn(2, 3, 8, 8)))
    assert keywords(nameless) == keywords(classifier, flat=True) == keywords(classifier)


class AnchorFree(nn.Module):
    """Boxes and scores are joined, and split again."""

    def __init__(self, num_classes=4):
        super().__init__()
        self.stem, self.num_classes = nn.Conv2d(3, 4, 3, padding=1), num_classes
        self.boxes = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2))
        self.scores = nn.ModuleList(nn.Conv2d(4, num_classes, 1) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        maps = zip([x, F.max_pool2d(x, 2)], self.boxes, self.scores, strict=True)
        joined = [torch.cat([box(x), score(x)], dim=1) for x, box, score in maps]
        rows = torch.cat([x.reshape(1, self.num_classes + 4, -1) for x in joined], 2)
        boxes, scores = rows.split([4, self.num_classes], dim=1)
        return torch.cat([boxes * 8, scores.sigmoid()], dim=1)


class Anchored(nn.Module):
    def __init__(self, num_classes=4):
        super().__init__()
        self.stem, self.width = nn.Conv2d(3, 4, 3, padding=1), num_classes + 5
        self.heads = nn.ModuleList(nn.Conv2d(4, 3 * self.width, 1) for _ in range(2))

    def forward(self, x):
        x, found = self.stem(x), []
        for x, head in zip([x, F.max_pool2d(x, 2)], self.heads, strict=True):  # noqa: B020
            y = head(x).reshape(1, 3, self.width, -1).transpose(2, 3).sigmoid()
            boxes = y[..., :4] * torch.tensor([8.0, 4, 2, 2])
            found.append(torch.cat([boxes, y[..., 4:]], 3).reshape(1, -1, self.width))
        return torch.cat(found, dim=1)


@pytest.mark.parametrize("net", [AnchorFree, Anchored])
@pytest.mark.parametrize(("before", "after"), [(6, 1), (1, 7)])
def test_a_detector_takes_other_classes(net, before, after):
    x = torch.randn(1, 3, 4, 4)
    model = export(net(before), x)
    assert keywords(model)["num_classes"] == before
    assert_builds(model, net(after), x, num_classes=after)


class Layer(nn.Module):
    def __init__(self, width, inner, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 12 * heads), nn.Linear(4 * heads, width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gain = nn.Parameter(torch.rand(width))

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.qkv(self.norm(x)).chunk(3, dim=-1)
        heads = (p.reshape(batch, length, self.heads, 4).transpose(1, 2) for p in parts)
        h = F.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = x + self.out(h.reshape(batch, length, 4 * self.heads))
        return x + self.down(self.up(x).relu()) * self.gain


class Transformer(nn.Module):
    """The stream, the heads together and the vocabulary are all 8 wide."""

    def __init__(
        self, vocab_size=8, num_layers=2, hidden_size=8, mlp_size=16, num_heads=2
    ):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, hidden_size)
        self.layers = nn.ModuleList(
            Layer(hidden_size, mlp_size, num_heads) for _ in range(num_layers)
        )
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, ids):
        x = self.tokens(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).softmax(dim=-1)


@pytest.fixture(scope="module", params=EXPORTERS)
def transformer(request):
    ids = torch.randint(8, (2, 3))
    return export(Transformer(), ids, exporter=request.param, axes=TEXT)


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 10},
        {"num_layers": 1},
        {"num_heads": 1},
        {"vocab_size": 9, "num_layers": 3, "mlp_size": 5, "num_heads": 3},
    ],
)
def test_a_transformer_takes_other_sizes(transformer, sizes):
    defaults = inspect.signature(Transformer).parameters
    assert keywords(transformer) == {n: each.default for n, each in defaults.items()}
    assert_builds(transformer, Transformer(**sizes), torch.randint(8, (3, 5)), **sizes)


def test_a_state_dict_tells_its_sizes(transformer):
    translation = pipeline.translate(read(transformer), "", Options())
    sizes = {"vocab_size": 9, "hidden_size": 6, "mlp_size": 5, "num_heads": 3}
    shapes = {key: x.shape for key, x in Transformer(**sizes).state_dict().items()}
    assert sizes_of(translation.shapes, shapes) == sizes


def ending(steps, outputs="y", **constants):
    text = f"""g (float[N, 4] x) => ({outputs}) {{
        a = Gemm<transB=1>(x, w1, b1)  r = Relu(a)  z = Gemm<transB=1>(r, w2, b2)
        {steps} }}"""
    weights = {"w1": randn(7, 4), "b1": randn(7), "w2": randn(6, 7), "b2": randn(6)}
    return parse(text, **weights, **constants)


@pytest.mark.parametrize(
    ("steps", "constants"),
    [
        ("s = Softmax(z)  y, i = TopK(s, k)", {"k": np.array([5])}),
        ("s = Softmax(z)  y = Gather<axis=1>(s, k)", {"k": np.array(4)}),
        ("i = ArgMax<axis=1>(z)  y = Mod(i, k)", {"k": np.array(3)}),
        ("s = Softmax(z)  y = MatMul(s, k)", {"k": np.arange(6, dtype="f")[:, None]}),
        ("s = Sigmoid(z)  t = ReduceSum(s, a1)  y = Div(t, k)", {"k": ROOT_OF_6}),
        ("y = LpNormalization(z)", {}),
        ("y = Tanh(z)", {}),
    ],
)
def test_what_would_break_or_counts_no_classes_is_not_offered(steps, constants):
    model = ending(steps, a1=np.array([1]), **constants)
    assert not keywords(model) and "**sizes" not in code_of(model)


def test_a_list_of_labels_grows_with_the_classes():
    steps = "p = Softmax(z)  i = ArgMax<axis=1, keepdims=0>(p)  y = Gather(labels, i)"
    model = ending(steps, "y, p", labels=np.array([3, 1, 4, 15, 9, 2]))
    labels, scores = type(onnx2fx.load(model))(num_classes=40)(torch.randn(50, 4))
    assert scores.shape == (50, 40) and labels.equal(scores.argmax(dim=1))


def test_negative_ids_count_from_the_end_of_a_larger_vocabulary():
    text = "g (int64[N] ids) => (y) { e = Gather(table, ids)  y = MatMul(e, w) }"
    model = parse(text, table=randn(9, 4), w=randn(4, 5))
    built = type(onnx2fx.load(model))(vocab_size=20)
    assert built(torch.tensor([-1])).equal(built(torch.tensor([19])))


def test_fixed_statistics_fix_the_channels():
    class Normalising(Classifier):
        def forward(self, x):
            mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
            return super().forward(x - mean)

    model = export(Normalising(), torch.randn(2, 3, 8, 8))
    assert keywords(model) == {"num_classes": 6}


@pytest.fixture
def generated(classifier, tmp_path):
    return runpy.run_path(str(onnx2fx.convert(classifier, tmp_path).module_path))


def test_load_keeps_what_fits_and_names_the_rest(generated, tmp_path):
    old = generated["load"]().state_dict()
    with pytest.warns(UserWarning) as caught:
        model = generated["load"](num_classes=2, dtype=torch.float64)
    [warning] = caught
    assert str(warning.message) == "Newly initialised: fc2.weight, fc2.bias"
    for key, tensor in model.state_dict().items():
        assert tensor.any() if "fc2" in key else tensor.equal(old[key].double())
    assert model(torch.randn(2, 3, 8, 8).double()).shape == (2, 2)


def test_a_resized_checkpoint_needs_its_sizes(generated, tmp_path):
    from safetensors.torch import save_file

    trained, path = generated["Model"](num_classes=2), tmp_path / "tuned.safetensors"
    save_file(trained.state_dict(), path)
    with pytest.raises(RuntimeError, match="size mismatch for fc2"):
        generated["load"](path)
    with warnings.catch_warnings(action="error"):
        assert generated["load"](path, num_classes=2).fc2.bias.equal(trained.fc2.bias)
    save_file({"fc2.bias": torch.zeros(6)}, path)
    with pytest.raises(RuntimeError, match="Missing key"):
        generated["load"](path)
    with pytest.raises(TypeError, match="num_clases"):
        generated["load"](num_clases=2)
