"""`verify` on models with a cache, given no inputs or sizes."""

import numpy as np
import onnx
import pytest

import onnx2fx
from onnx2fx.reader import read
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.search import find_samples
from tests.ops.quantized_support import codes, scales
from tests.support import parse, randn, run_onnxruntime

CACHE = "float[batch, 1, past_length, kv_cache_dim]"
PRESENT = "float[batch, 1, total_length, kv_cache_dim]"
SLIDING = ", sliding_window_cache = 1, local_window_size = 20"


def samples_of(model, **dims):
    return find_samples(Oracle(model, read(model)), None, dims)


def like_genai(settings=""):
    return parse(
        f"""g (int64[batch, sequence] ids, int64[batch, total_length] mask,
               {CACHE} past_key, {CACHE} past_value)
            => (y, {PRESENT} present_key, {PRESENT} present_value) {{
            table = Transpose (head)  x = Gather (table, ids)
            qkv = com.microsoft.MatMulNBits
                <K = 32, N = 64, block_size = 32, accuracy_level = 4> (x, w, w_scales)
            shape = Shape (mask)  size = Gather (shape, one)
            total = Cast <to = 6> (size)
            count = ReduceSum <keepdims = 0> (mask, axes)
            last = Sub (count, one)  lengths = Cast <to = 6> (last)
            y, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1 {settings}>
                (qkv, "", "", past_key, past_value, lengths, total)
        }}""",
        head=randn(32, 300),
        w=codes(np.uint8, 64, 1, 16),
        w_scales=scales(64),
        one=np.int64(1),
        axes=np.int64([1]),
    )


def merged():
    return parse(
        """g (float[batch, sequence, 4] x, int64[batch, sequence] position_ids,
              float[batch, past_length, 4] past_0, bool[1] use_cache_branch)
            => (y, present_0) {
            present_0 = If (use_cache_branch) <
                then_branch = a () => (float[?, ?, 4] b) {
                    c = Sin (x)  b = Concat <axis = 1> (past_0, c) },
                else_branch = d () => (float[?, ?, 4] e) { e = Cos (x) }>
            y = Neg (position_ids)
        }"""
    )


def decoding_steps(samples, cache, output):
    """The sample with an empty cache, and the one that goes on from it."""
    [index] = [i for i, each in enumerate(samples) if not each.feeds[cache].any()]
    prompt, step = samples[index : index + 2]
    np.testing.assert_array_equal(step.feeds[cache], prompt.expected[output])
    return prompt.feeds, step.feeds


@pytest.mark.parametrize("settings", ["", SLIDING])
def test_a_file_like_genais_passes(settings):
    report = onnx2fx.verify(like_genai(settings))
    assert (report.status, report.node_by_node) == ("passed", False)


def test_the_cache_is_tried_empty_and_filled():
    samples = samples_of(like_genai())
    prompt, step = decoding_steps(samples, "past_key", 1)
    assert prompt["past_key"].shape == (2, 1, 0, 16)
    assert (step["ids"].shape, step["mask"].shape) == ((2, 1), (2, 13))
    assert (step["mask"].sum(1) == prompt["mask"].sum(1) + 1).all()
    assert prompt["ids"].max() > 32


def test_onnxruntimes_int8_rounding_is_off():
    model = like_genai()
    first = samples_of(model)[0]
    assert (
        abs(run_onnxruntime(model, first.feeds)[0] - first.expected[0].numpy()).max()
        > 1e-4
    )
    [product] = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    product.attribute.pop()
    exact = run_onnxruntime(model, first.feeds)[0]
    np.testing.assert_allclose(first.expected[0], exact, atol=1e-6)


def test_a_sliding_cache_holds_its_window_and_overflows():
    samples = samples_of(like_genai(SLIDING))
    decoding_steps(samples, "past_key", 1)
    assert {each.feeds["past_key"].shape[2] for each in samples} == {20}
    assert max(each.feeds["mask"].sum(1).max() for each in samples) > 20


def test_a_given_total_leaves_the_rest_to_the_cache():
    feeds = samples_of(like_genai(), total_length=30)[0].feeds
    assert feeds["ids"].shape[1] + feeds["past_key"].shape[2] == 30


def test_a_merged_decoder_is_told_whether_it_has_a_cache():
    prompt, step = decoding_steps(samples_of(merged()), "past_0", 1)
    assert (prompt["use_cache_branch"], step["use_cache_branch"]) == (False, True)
    assert step["position_ids"].tolist() == [[12], [12]]


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_a_fault_in_either_branch_is_found(function, tmp_path):
    onnx.save(merged(), source := tmp_path / "model.onnx")
    onnx2fx.convert(source, tmp_path)
    path = tmp_path / "model.py"
    path.write_text(path.read_text().replace(f"{function}(", "tanh("))
    assert onnx2fx.verify(source, module=path).status == "failed"
