"""A tiny decoder with the nodes and names that onnxruntime-genai's builder writes."""

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper

VOCABULARY, WIDTH, HEAD, BLOCK = 48, 32, 16, 16
_CONTRIB = "MatMulNBits GatherBlockQuantized GroupQueryAttention".split()
_CONTRIB += ["SkipSimplifiedLayerNormalization"]


class _Builder:
    def __init__(self, int4):
        self.int4, self.random = int4, np.random.RandomState(0)
        self.nodes, self.tensors = [], {}

    def store(self, name, array):
        self.tensors[name] = np.asarray(array)
        return name

    def floats(self, name, *shape, mean=0.0, spread=0.2):
        values = self.random.normal(mean, spread, shape).astype(np.float32)
        return self.store(name, values)

    def add(self, op, name, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"{name}/output_0"]
        domain = "com.microsoft" * (op in _CONTRIB)
        node = helper.make_node(op, inputs, outputs, name, domain=domain, **attributes)
        self.nodes.append(node)
        return outputs[0]

    def reshape(self, name, x, *sizes):
        return self.add("Reshape", name, x, self.store(f"{name}/sizes", sizes))

    def matrix(self, module, inputs, outputs):
        name = module[1:].replace("/", ".") + ".MatMul.weight"
        if not self.int4:
            return [self.floats(name, inputs, outputs)]
        shape = outputs, inputs // BLOCK, BLOCK // 2
        codes = self.store(f"{name}_Q4", self.random.randint(0, 256, shape, np.uint8))
        return [codes, self.floats(f"{name}_scales", *shape[:2], spread=0.04)]

    def linear(self, module, x, outputs, bias=False, matrix=None, result=None):
        operands = x, *(matrix or self.matrix(module, WIDTH, outputs))
        layout = {"K": WIDTH, "N": outputs, "bits": 4, "block_size": BLOCK}
        op, name = ("MatMulNBits", "MatMul_Q4") if self.int4 else ("MatMul", "MatMul")
        layout = layout if self.int4 else {}
        y = self.add(op, f"{module}/{name}", *operands, outputs=result, **layout)
        if bias:
            term = self.floats(module[1:].replace("/", ".") + ".Add.bias", outputs)
            y = self.add("Add", f"{module}/Add", y, term)
        return y

    def embedding(self, matrix):
        module = "/model/embed_tokens"
        if not self.int4:
            table = self.add("Transpose", f"{module}/Transpose", *matrix, perm=[1, 0])
            return self.add("Gather", f"{module}/Gather", table, "input_ids")
        table = self.reshape(f"{module}/Reshape", matrix[0], VOCABULARY, WIDTH // 2)
        op, operands = "GatherBlockQuantized", (table, "input_ids", matrix[1])
        return self.add(op, f"{module}/{op}", *operands, bits=4, block_size=BLOCK)

    def norm(self, module, x, update):
        """The normed sum, and the sum."""
        weight = self.floats(module[1:].replace("/", ".") + ".weight", WIDTH, mean=1)
        if update is None:
            op = "SimplifiedLayerNormalization"
            return self.add(op, f"{module}/LayerNorm", x, weight, epsilon=1e-6), x
        op, name = "SkipSimplifiedLayerNormalization", f"{module}/SkipLayerNorm"
        outputs = [f"{module}/output_0", "", "", f"{module}/output_3"]
        y = self.add(op, name, x, update, weight, outputs=outputs, epsilon=1e-6)
        return y, outputs[3]

    def head_norm(self, module, x, width):
        name = module[1:].replace("/", ".") + ".layernorm.weight"
        x = self.reshape(f"{module}/Reshape_1", x, 0, -1, HEAD)
        op, weight = "SimplifiedLayerNormalization", self.floats(name, HEAD, mean=1)
        x = self.add(op, f"{module}/{op}", x, weight, epsilon=1e-6)
        return self.reshape(f"{module}/Reshape_2", x, 0, -1, width)

    def attention(self, index, x, shared, extras):
        module = f"/model/layers.{index}/attn"
        qkv = [self.linear(f"{module}/qkv_proj", x, WIDTH + 2 * HEAD, extras), "", ""]
        if extras:
            name = f"{module}/qkv_proj/Split"
            sizes = self.store(f"{name}/sizes", [WIDTH, HEAD, HEAD])
            x, qkv = qkv[0], [f"{name}/output_{i}" for i in range(3)]
            self.add("Split", name, x, sizes, outputs=qkv, axis=-1)
            qkv[0] = self.head_norm(f"{module}/q_norm", qkv[0], WIDTH)
            qkv[1] = self.head_norm(f"{module}/k_norm", qkv[1], HEAD)
        past = [f"past_key_values.{index}.{part}" for part in ("key", "value")]
        outputs = [
            f"{module}/output_0",
            f"present.{index}.key",
            f"present.{index}.value",
        ]
        op, heads = "GroupQueryAttention", {"num_heads": 2, "kv_num_heads": 1}
        operands = *qkv, *past, *shared
        x = self.add(
            op, f"{module}/{op}", *operands, outputs=outputs, do_rotary=1, **heads
        )
        return self.linear(f"{module}/o_proj", x, WIDTH)

    def mlp(self, module, x):
        gate = self.linear(f"{module}/gate_proj", x, WIDTH)
        up = self.linear(f"{module}/up_proj", x, WIDTH)
        sigmoid = self.add("Sigmoid", f"{module}/act_fn/Sigmoid", gate)
        gate = self.add("Mul", f"{module}/act_fn/Mul", gate, sigmoid)
        x = self.add("Mul", f"{module}/Mul", gate, up)
        return self.linear(f"{module}/down_proj", x, WIDTH)

    def positions(self):
        """What all layers share: the last positions, the length and rotary tables."""
        name, mask = "/model/attn_mask_reformat/attn_mask_subgraph", "attention_mask"
        ones, one = self.store(f"{name}/ones", [1]), self.store(f"{name}/one", 1)
        last = self.add("ReduceSum", f"{name}/ReduceSum", mask, ones, keepdims=0)
        last = self.add("Sub", f"{name}/Sub", last, ones)
        shape = self.add("Shape", f"{name}/Shape", mask)
        total = self.add("Gather", f"{name}/Gather", shape, one)
        angles = np.outer(np.arange(128), 0.3 ** np.arange(HEAD // 2))
        return (
            self.add("Cast", f"{name}/Sub/Cast", last, to=T.INT32),
            self.add("Cast", f"{name}/Gather/Cast", total, to=T.INT32),
            self.store("cos_cache", np.cos(angles).astype(np.float32)),
            self.store("sin_cache", np.sin(angles).astype(np.float32)),
        )


def decoder(layers=3, int4=False, extras=False):
    """Its head is tied. `extras` adds a bias, and norms of the queries and keys."""
    build = _Builder(int4)
    shared, head = build.positions(), build.matrix("/lm_head", WIDTH, VOCABULARY)
    x, update = build.embedding(head), None
    for index in range(layers):
        layer = f"/model/layers.{index}"
        normed, x = build.norm(f"{layer}/input_layernorm", x, update)
        update = build.attention(index, normed, shared, extras)
        normed, x = build.norm(f"{layer}/post_attention_layernorm", x, update)
        update = build.mlp(f"{layer}/mlp", normed)
    x, _ = build.norm(f"/model/layers.{layers}/final_norm_layernorm", x, update)
    build.linear("/lm_head", x, VOCABULARY, matrix=head, result=["logits"])

    port = helper.make_tensor_value_info
    inputs = [port("input_ids", T.INT64, ["batch_size", "sequence_length"])]
    inputs += [port("attention_mask", T.INT64, ["batch_size", "total_sequence_length"])]
    outputs = [port("logits", T.FLOAT, ["batch_size", "sequence_length", VOCABULARY])]
    for cache in (f"{i}.{part}" for part in ("key", "value") for i in range(layers)):
        shape = ["batch_size", 1, "past_sequence_length", "kv_cache_dim"]
        inputs.append(port(f"past_key_values.{cache}", T.FLOAT, shape))
        shape = ["batch_size", 1, "total_sequence_length", HEAD]
        outputs.append(port(f"present.{cache}", T.FLOAT, shape))
    stored = [onnx.numpy_helper.from_array(a, n) for n, a in build.tensors.items()]
    graph = helper.make_graph(build.nodes, "decoder", inputs, outputs, stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def prompt(model, batch=2, length=5):
    """Feeds with an empty cache."""
    ids = np.random.RandomState(1).randint(0, VOCABULARY, (batch, length), np.int64)
    empty = np.zeros((batch, 1, 0, HEAD), np.float32)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {port.name: empty for port in model.graph.input[2:]}
