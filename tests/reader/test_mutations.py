"""Damaged models end in success or in a foreseen error, never in anything else."""

import random
from pathlib import Path

import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor

import onnx2fx
from benchmarks.large_models import memory
from onnx2fx.errors import InternalError
from tests.files import in_child, linear, linux_only, load_written, point
from tests.support import parse

CASES = sorted(Path(__file__).parents[1].glob("cases/*.onnxtxt"))
INTEGERS = [0, 1, 2, 3, 5, 7, 8, 9, 11, 16, 17, 22, -1, -2, -9, 1000, 2**31 - 1]
LONG_INTEGERS = [*INTEGERS, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-40, 1e38, float("inf"), float("nan")]
OPS = sorted(s.name for s in onnx.defs.get_all_schemas() if not s.domain)


def originals():
    models = [onnx.parser.parse_model(path.read_text("utf-8")) for path in CASES]
    external = linear()
    data = point(external.graph.initializer[0], "data", offset=0, length=4 * 64 * 64)
    loop = parse("""
        g (float[N, 2] x, int64 n) => (float[N, 2] y, float[K, N, 2] all) {
            y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[N, 2] v)
                => (bool c, float[N, 2] w, float[N, 2] s)
                { w = com.microsoft.Scale<by = 2.0>(v)  s = Neg(w) }>
        }
        <domain: "com.microsoft", opset_import: ["" : 18]>
        Scale <by> (p) => (q)
            { f = Constant<value_float: float = @by>()  q = Mul(p, f) }
    """)
    return [*models, linear(), external, loop], data


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields_of(inner)


def new_value(field, rng, words):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    return rng.choice(
        {
            FieldDescriptor.TYPE_STRING: OPS if field.name == "op_type" else words,
            FieldDescriptor.TYPE_BYTES: [b"", rng.randbytes(4), rng.randbytes(24)],
            FieldDescriptor.TYPE_FLOAT: FLOATS,
            FieldDescriptor.TYPE_DOUBLE: FLOATS,
            FieldDescriptor.TYPE_INT64: LONG_INTEGERS,
            FieldDescriptor.TYPE_UINT64: [0, 2**64 - 1],
        }.get(field.type, INTEGERS)
    )


def mutate_field(model, rng):
    places = list(fields_of(model))
    values = [getattr(message, field.name) for message, field in places]
    words = ["", *(value for value in values if isinstance(value, str))]
    message, field = rng.choice(places)
    value, action = getattr(message, field.name), rng.random()
    if not field.is_repeated:
        if field.message_type or action < 0.15:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, new_value(field, rng, words))
    elif action < 0.2 or (field.message_type and action < 0.6):
        del value[rng.randrange(len(value))]
    elif action < 0.4 or field.message_type:
        value.append(rng.choice(value))
    else:
        value[rng.randrange(len(value))] = new_value(field, rng, words)


def mutant(models, seed):
    rng, model = random.Random(seed), onnx.ModelProto()
    model.CopyFrom(rng.choice(models))
    if seed % 4:
        for _ in range(rng.choice([1, 1, 2, 3])):
            if model.ListFields():
                mutate_field(model, rng)
        return model.SerializeToString()
    data = bytearray(model.SerializeToString())
    start, size = rng.randrange(min(len(data), 600)), rng.choice([1, 1, 1, 2, 8])
    data[start : start + size] = rng.randbytes(rng.choice([size, size, size, 0]))
    return bytes(data)


def converts(source, out):
    try:
        result = onnx2fx.convert(source, out, force=True)
    except InternalError:
        raise
    except onnx2fx.Error as error:
        assert str(error).startswith(f"{source}: ")
        return False
    load_written(result.module_path)
    return True


@linux_only
@pytest.mark.parametrize("batch", range(2))
def test_mutants(tmp_path, pytestconfig, batch):
    models, data = originals()
    (tmp_path / "data").write_bytes(data)
    count = 5000 if pytestconfig.getoption("--long") else 200

    def run():
        source, successes = tmp_path / "model.onnx", 0
        for seed in range(batch * count, (batch + 1) * count):
            print("seed", seed, flush=True)
            source.write_bytes(mutant(models, seed))
            successes += converts(source, tmp_path / "out")
        assert count / 10 < successes < count * 9 / 10

    assert in_child(run, count * 3, DATA=memory("VmData") + 2**30, CPU=count // 2) == 0
