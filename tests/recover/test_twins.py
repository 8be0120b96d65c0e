"""An If whose bodies use the same weights becomes one model with small branches."""

import copy
import random

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

import onnx2fx
from onnx2fx.reader.protos import all_nodes
from tests.recover import seq2seq
from tests.recover.seq2seq import feeds
from tests.support import (
    arguments,
    assert_same,
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
)

BOTH = feeds(past=0), feeds(past=3, length=1), feeds(past=2, length=3, batch=1)


@pytest.fixture(scope="module")
def merged():
    return seq2seq.files()["decoder_model_merged"]


@pytest.fixture(scope="module")
def module(merged):
    return onnx2fx.load(merged)


def tree(module):
    return {name: type(each).__name__ for name, each in module.named_modules()}


@pytest.mark.parametrize("flat", [False, True])
def test_both_branches_are_right(merged, flat):
    check(merged, *BOTH, flat=flat)


def test_it_has_the_modules_and_weights_of_the_original(module):
    _, original = seq2seq.original()
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert tree(module) == tree(onnx2fx.load(seq2seq.files()["decoder_model"]))


def test_what_both_bodies_compute_is_printed_once(merged):
    code = code_of(merged)
    assert code.count("self.q_proj(") == code.count("self.k_proj(") == 2
    assert code.count("self.lm_head(") == 1


@pytest.mark.parametrize("given", BOTH[:2])
def test_a_fixed_branch_keeps_the_names_and_compiles(merged, module, given):
    fixed = onnx2fx.load(merged, fix={"use_cache_branch": given["use_cache_branch"]})
    assert fixed.state_dict().keys() <= module.state_dict().keys()
    compiled = torch.compile(fixed, fullgraph=True, backend="eager")
    assert_same(
        compiled(*arguments(merged, given)[:-1]), run_onnxruntime(merged, given)
    )


@pytest.mark.parametrize("fixed", [False, True])
def test_it_trains_with_no_cache_passed(merged, fixed):
    flag = {"use_cache_branch": False}
    module = onnx2fx.load(merged, fix=flag if fixed else {}).train()
    original = copy.deepcopy(seq2seq.original()[1])
    inputs = arguments(merged, BOTH[0])[:2]
    module(*inputs, **{} if fixed else flag)[0].square().sum().backward()
    original(*inputs)[0].square().sum().backward()
    got, wanted = (
        {n: p.grad for n, p in m.named_parameters()} for m in (module, original)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_the_flag_decides_whether_a_cache_is_read(merged, module):
    given = feeds(past=3) | {"use_cache_branch": np.array([False])}
    expected, inputs = run_onnxruntime(merged, given), arguments(merged, given)
    assert_same(module(*inputs), expected)
    assert_same(module(*inputs[:2], use_cache_branch=True), expected)
    assert (
        "use_cache"
        not in code_of(merged).partition("class Model")[0].split('"""', 2)[2]
    )


def test_keys_with_the_suffix_still_load(module):
    trained = {key: value + 1 for key, value in module.state_dict().items()}
    old = {
        k + "_merged_0" * ("bias" in k or "embed" in k): v for k, v in trained.items()
    }
    module = copy.deepcopy(module)
    module.load_state_dict(old | {"present.0.encoder.key": torch.zeros(0, 2, 1, 4)})
    torch.testing.assert_close(module.state_dict(), trained)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        module.load_state_dict(old | {"other": torch.ones(1)})


def test_nodes_need_no_names(merged, module):
    bare = copy.deepcopy(merged)
    for node in all_nodes(bare):
        node.name = ""
    assert len(check(bare, *BOTH).state_dict()) == len(module.state_dict())
    assert code_of(bare).count("q_proj(") <= 2 * seq2seq.LAYERS


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_quantised_one_has_the_unmerged_names(merged, tmp_path, dequantize):
    modules = []
    for model in (seq2seq.files()["decoder_model"], merged):
        path = tmp_path / "model.onnx"
        quantize_dynamic(
            copy.deepcopy(model), path, extra_options={"EnableSubgraph": True}
        )
        modules.append(onnx2fx.load(onnx.load(path), dequantize=dequantize))
    assert modules[1].state_dict().keys() == modules[0].state_dict().keys()
    assert tree(modules[1]) == tree(modules[0])
    for given in () if dequantize else BOTH:
        expected = run_onnxruntime(onnx.load(path), given)
        assert_same(modules[1](*arguments(merged, given)), expected, atol=1e-4)


STEPS = [
    "{0} = Tanh({1})",
    "{0} = Add({1}, {2})",
    "{0} = Sub({1}, k)",
    "{0} = Max({1}, {2})",
    "{0} = Identity({1})",
    "s{0} = Shape({2})  {0} = Reshape({1}, s{0})",
    "a{0}, b{0} = Split <axis=1, num_outputs=2> ({1})"
    " {0} = Concat <axis=1> (b{0}, a{0})",
]


def random_body(seed, changes):
    """Six products in a chain. `changes` draws what this body has of its own."""
    common, values, lines = random.Random(seed), ["x"], []
    for index in changes.sample(range(6), 6) if seed % 8 == 0 else range(6):
        for given in (f"{{0}} = MatMul({{1}}, w{index})", None, None):
            step, other = common.choice(STEPS), common.choice(values)
            if changes.random() < 0.2:
                step, other = changes.choice(STEPS), changes.choice(values)
            lines.append((given or step).format(f"v{len(values)}", values[-1], other))
            values.append(f"v{len(values)}")
    second = changes.choice(values[1:-1])
    return f"body () => ({values[-1]}, {second}) {{ {'  '.join(lines)} }}"


@pytest.mark.parametrize("seed", range(16))
def test_any_two_bodies_keep_their_results(seed):
    changes = random.Random(-seed)
    model = parse(
        f"""g (float[N, 4] x, float[4] k, bool flag) => (y, z) {{
            y, z = If(flag) <then_branch = {random_body(seed, changes)},
                             else_branch = {random_body(seed, changes)}>
        }}""",
        **{f"w{index}": randn(4, 4, seed=index) / 2 for index in range(6)},
    )
    given = {"x": randn(3, 4), "k": randn(4)}
    module = check(model, *(given | {"flag": np.array(flag)} for flag in (True, False)))
    assert len(list(module.parameters())) == 6


def test_a_body_that_has_a_module_may_give_a_size():
    def body(table, measured):
        return f"""body () => (y) {{
            ["/net/Shape"] s = Shape({measured})
            ["/net/Concat"] n = Concat<axis=0>(s, rest)
            ["/net/positions/Gather"] p = Gather({table}, ids)
            ["/net/positions/Tanh"] t = Tanh(p)
            ["/net/Expand"] e = Expand(t, n)  ["/net/a/MatMul"] a = MatMul(e, w0)
            ["/net/b/MatMul"] b = MatMul(a, w1)
            ["/net/c/MatMul"] y = MatMul(b, w2) }}"""

    names = ["w0", "w1", "w2", "t0", "t1"]
    model = parse(
        f"""g (int64[N] ids, float[M] new, float[P] old, bool flag) => (y) {{
            y = If(flag) <then_branch = {body("t0", "old")},
                          else_branch = {body("t1", "new")}>
        }}""",
        rest=np.array([1, 1]),
        **{name: randn(4, 4, seed=index) for index, name in enumerate(names)},
    )
    given = {"ids": np.array([0, 3, 1]), "new": randn(2), "old": randn(5)}
    check(model, *(given | {"flag": np.array(flag)} for flag in (True, False)))
