"""The inputs that `verify` makes up."""

import numpy as np
import pytest

from onnx2fx.errors import UsageError
from onnx2fx.reader import read
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.search import find_samples
from onnx2fx.verification.session import OracleError
from tests.support import parse, randn


def made(model, inputs=None, **dims):
    return find_samples(Oracle(model, read(model)), inputs, dims)[0].feeds


def text_model():
    return parse(
        """g (int64[b, n] ids, int64[b, n] kinds, int64[b, n] attention_mask,
              int64[b] lengths) => (y) {
            narrow = Cast <to = 6> (ids)
            words = Gather(vocabulary, narrow)  extra = Gather(types, kinds)
            y = Add(words, extra)
        }""",
        vocabulary=randn(500, 4),
        types=randn(3, 4),
    )


def test_tokens_span_their_table_and_masks_have_padding():
    feeds = made(text_model())
    assert feeds["ids"].min() >= 0 and 250 < feeds["ids"].max() < 500
    assert set(feeds["kinds"].flat) == {0, 1, 2}
    assert feeds["attention_mask"][0].all()
    assert feeds["attention_mask"][1].tolist() == [1] * 10 + [0] * 2
    assert feeds["lengths"].tolist() == [12, 12]


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_ids_span_their_table_behind_the_guard_of_keras(dtype):
    model = parse(
        f"""g ({dtype}[b, n] x) => (y) {{
            ids = Cast <to = 6> (x)  wrapped = Add(ids, rows)  low = Less(ids, zero)
            high = Not(low)  on = Cast <to = 6> (low)  off = Cast <to = 6> (high)
            new = Mul(on, wrapped)  old = Mul(ids, off)  chosen = Add(new, old)
            y = Gather(table, chosen)
        }}""",
        rows=np.int32(500),
        zero=np.int32(0),
        table=randn(500, 4),
    )
    ids = made(model)["x"]
    assert ids.min() >= 0 and 250 < ids.max() < 500 and not (ids % 1).any()


def test_the_batch_can_be_set_whatever_the_file_calls_it():
    model = parse(
        "g (float[unk__1, unk__2] x, float[?, 1] gain) => (y) { y = Mul(x, gain) }"
    )
    feeds = made(model, batch=5)
    assert [value.shape for value in feeds.values()] == [(5, 12), (5, 1)]
    with pytest.raises(UsageError, match="no dynamic dimension 'batch'"):
        made(parse("g (float[1, n] x) => (y) { y = Relu(x) }"), batch=5)


def test_given_inputs_and_dims_size_the_rest():
    assert made(text_model(), n=5)["kinds"].shape == (2, 5)
    feeds = made(text_model(), {"ids": np.ones((3, 7), np.int32)})
    assert (feeds["ids"].dtype, feeds["kinds"].shape) == (np.int64, (3, 7))


def test_sizes_are_tried_until_the_model_accepts_them():
    model = parse(
        "g (float[?, 3, ?, ?] x) => (y) { y = Reshape(x, shape) }",
        shape=np.array([1, 3 * 224 * 224]),
    )
    image = made(model)["x"]
    assert image.shape == (1, 3, 224, 224)
    assert image.min() >= 0 and image.max() <= 1


def test_sizes_of_one_kind_differ_if_they_may():
    ports = """float[1, source] a, float[1, target] b, float[1, samples] sound,
        float[1, 3, height, width] image"""
    apart = parse(f"g ({ports}) => (y) {{ y = Concat <axis = 1> (a, b) }}")
    a, b, sound, image = (value.shape for value in made(apart).values())
    assert a != b
    assert (sound, image) == ((1, 8000), (1, 3, 64, 96))
    together = parse(f"g ({ports}) => (y) {{ y = Add(a, b) }}")
    assert made(together, source=5)["b"].shape == (1, 5)


def test_the_other_branch_gets_quiet_inputs_too():
    model = parse(
        """g (float[4, 64] x, int64 sr) => (y) {
            wide = Equal(sr, usual)
            y = If(wide) <then_branch = a () => (p) { p = Sin(x) },
                else_branch = b () => (q) { q = Tanh(x) }>
        }""",
        usual=np.int64(16000),
    )
    samples = find_samples(Oracle(model, read(model)), None, {})
    spreads = [each.feeds["x"].std() for each in samples if each.feeds["sr"] == 8000]
    assert spreads == pytest.approx([1, 1 / 32], rel=0.1)


def test_an_unusual_size_must_be_given():
    model = parse("g (float[1, ?] x) => (y) { y = Add(x, w) }", w=randn(2, 1, 19))
    assert made(model, **{"x.1": 19})["x"].shape == (1, 19)
    model = parse("g (float[1, ?] x) => (y) { y = MatMul(x, w) }", w=randn(19, 2))
    with pytest.raises(OracleError, match="--inputs or --dim"):
        made(model)


def test_the_mask_covers_the_cache_and_the_new_tokens():
    model = parse("""g (float[batch, sequence] x, float[batch, past_sequence] cache,
                        float[batch, total_sequence] mask) => (y) {
        all = Concat <axis = 1> (cache, x)  y = Mul(all, mask)
    }""")
    shapes = [value.shape for value in made(model, sequence=4).values()]
    assert shapes == [(2, 4), (2, 3), (2, 7)]


def test_inputs_stay_in_the_domain_of_a_root():
    assert made(parse("g (float[9, 9] x) => (y) { y = Sqrt(x) }"))["x"].min() > 0


@pytest.mark.parametrize(
    ("inputs", "dims", "message"),
    [
        ({"id": [[1]]}, {}, "no input 'id'; it has 'ids', 'kinds'"),
        ({"ids": [[1.5]]}, {}, "must be int64, not float64"),
        ({"ids": [1]}, {}, r"must have the shape \['b', 'n'\], not \[1\]"),
        ({}, {"m": 1}, "no dynamic dimension 'm'; it has 'b', 'n'"),
        ({"ids": [[1]]}, {"n": 2}, "'n' is set to 2, but is 1 in input 'ids'"),
        ("absent.npz", {}, "can't read absent.npz"),
        (__file__, {}, "not an .npz file"),
    ],
)
def test_wrong_inputs(inputs, dims, message):
    with pytest.raises(UsageError, match=message):
        made(text_model(), inputs, **dims)


@pytest.mark.parametrize(
    ("scales", "first", "odd"),
    [
        ([1, 1, 2, 2], (64, 96), (77, 109)),
        ([1, 1, 4, 4], (32, 48), (39, 55)),
        ([1, 1, 16, 16], (16, 24), (19, 27)),
        ([1, 64, 1, 1], (64, 96), (77, 109)),
    ],
)
def test_a_model_that_enlarges_images_gets_small_ones(scales, first, odd):
    model = parse(
        'g (float[1, 2, h, w] x) => (y) { y = Resize(x, "", scales) }',
        scales=np.float32(scales),
    )
    samples = find_samples(Oracle(model, read(model)), None, {})
    assert [each.feeds["x"].shape[2:] for each in samples[:2]] == [first, odd]
    assert made(model, h=70)["x"].shape[2] == 70


@pytest.mark.parametrize(("frames", "gain"), [(100, 1 / 8), (0.01, 1)])
def test_floats_are_small_if_that_shortens_the_output(frames, gain):
    model = parse(
        """g (float[1, 500] voice) => (y) {
            energy = ReduceL1<keepdims = 0>(voice)
            duration = Mul(energy, frames)
            end = Add(duration, pause)
            y = Range(zero, end, one)
        }""",
        frames=np.float32(frames),
        pause=np.float32(10),
        zero=np.float32(0),
        one=np.float32(1),
    )
    samples = find_samples(Oracle(model, read(model)), None, {})
    spreads = [each.feeds["voice"].std() for each in samples]
    assert spreads == pytest.approx([gain, gain, gain / 32], rel=0.1)
    assert [each.gain for each in samples] == [1, 1, 1 / 32]
