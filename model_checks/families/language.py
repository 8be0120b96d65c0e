"""Language models as people download them: from Optimum, genai and the optimisers."""

import functools
import runpy
import shutil
import sys
import tempfile
from dataclasses import replace

import onnx
import torch

import onnx2fx
from model_checks.comparisons import Comparison, largest_error
from model_checks.expectations import at_most, one_attention_call
from model_checks.registry import Origin, check
from model_checks.toolkit.caches import decoder_feeds
from model_checks.toolkit.edits import without_int8_rounding
from model_checks.toolkit.fetch import package_dir, pretrained
from model_checks.toolkit.runtime import saved_feeds

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"

OPTIMUM = Origin(
    "Optimum",
    "random",
    "reduced",
    "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.55.4 tokenizers==0.21.4"
    " huggingface_hub==0.36.2",
)
GENAI = Origin("onnxruntime-genai", "random", "reduced", "onnxruntime-genai==0.18.0")
TOOLS = Origin("Optimum, onnxruntime's tools", "random", "reduced")
OPTIMISER = Origin("Xenova/all-MiniLM-L6-v2, onnxruntime's optimiser", "published")

DECODER = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GPT2 = {"vocab_size": 1024, "n_embd": 64, "n_layer": 6, "n_head": 4, "n_positions": 128}
T5 = {"vocab_size": 1024, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 4}
T5 |= {"num_heads": 4, "decoder_start_token_id": 0}
LFM2 = DECODER | {"layer_types": ["conv", "conv", "full_attention"] * 2}
# The builder slides only the listed layers. onnxruntime leaves a cache's unused rows
# undefined, so the window is shorter than every input.
MISTRAL = DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention"] * 6}
HYBRID = DECODER | {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128}
ONE_LAYER = at_most(220), one_attention_call

# onnxruntime's CPU kernels widen float16 to float32, so it rounds less often.
HALF = Comparison(largest_error, 1e-2, "float16, and node by node", node_by_node=True)
QUANTISED = Comparison(largest_error, 0.08, "and node by node", node_by_node=True)


def unfused(generated):
    """The builder's file has the layers of the model that it was built from."""
    network = generated.module.model
    if not isinstance(network.embed_tokens, torch.nn.Embedding):
        return "the table is no nn.Embedding"
    if not all(hasattr(layer, "mlp") for layer in network.layers):
        return "something else is among the layers"
    wrapped = [
        name
        for name, module in network.named_modules()
        if name.endswith("_proj") and not isinstance(module, torch.nn.Linear)
    ]
    return f"{wrapped[0]} is no nn.Linear" if wrapped else None


def as_unmerged(generated):
    """A merged decoder has the modules and the weights of the one without a past."""
    merged = generated.module
    plain = onnx2fx.load(generated.source.with_name("export") / "decoder_model.onnx")
    trees = [
        {(n, type(m).__name__) for n, m in x.named_modules()} for x in (merged, plain)
    ]
    if strays := trees[0] ^ trees[1]:
        return f"only one of the two decoders has {min(strays)}"
    own, wanted = merged.state_dict(), plain.state_dict()
    same = own.keys() == wanted.keys() and all(own[k].equal(wanted[k]) for k in own)
    return None if same else "its weights are not the unmerged decoder's"


def all_in_layers(generated):
    keys = generated.module.state_dict()
    strays = [k for k in keys if not k.startswith(("embeddings.", "encoder.layer."))]
    return f"{strays[0]} lies outside the layers" if strays else None


def _of(repo, origin):
    source = f"{repo}, {origin.source}"
    return replace(origin, source=source, weights="pretrained", size="full")


def _save_source(folder, repo=None, kind=None, config=None):
    """A pretrained model, or a random one whose norms and biases all differ."""
    import transformers as tf

    config = pretrained(tf.AutoConfig, repo) if repo else getattr(tf, kind)(**config)
    if config.model_type == "whisper":
        auto = tf.AutoModelForSpeechSeq2Seq
    elif hasattr(config, "vision_config"):
        auto = tf.AutoModelForImageTextToText
    elif config.is_encoder_decoder:
        auto = tf.AutoModelForSeq2SeqLM
    else:
        auto = tf.AutoModelForCausalLM
    net = pretrained(auto, repo).float() if repo else auto.from_config(config)
    for parameter in () if repo else net.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.03)
    net.save_pretrained(folder)
    return config


@check("llama", OPTIMUM, *ONE_LAYER, kind="LlamaConfig", config=DECODER)
@check("gpt2", OPTIMUM, *ONE_LAYER, kind="GPT2Config", config=GPT2)
@check(
    "t5_merged",
    OPTIMUM,
    at_most(340),
    as_unmerged,
    task="text2text-generation",
    kind="T5Config",
    config=T5,
)
@check("smollm2_optimum", _of(SMOLLM, OPTIMUM), *ONE_LAYER, repo=SMOLLM)
@check(
    "whisper_merged",
    _of(WHISPER, OPTIMUM),
    at_most(280),
    as_unmerged,
    task="automatic-speech-recognition",
    repo=WHISPER,
)
def optimum(path, task="text-generation", **model):
    """An encoder-decoder's split files stay in `export/`."""
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    sys.modules["kernels"] = None  # optional, and it needs a newer huggingface_hub
    from optimum.exporters.onnx import main_export

    export = path.with_name("export")
    with tempfile.TemporaryDirectory() as source:
        merged = _save_source(source, **model).is_encoder_decoder
        main_export(source, export, task=f"{task}-with-past", do_validation=False)
    shutil.move(export / ("decoder_model_merged.onnx" if merged else path.name), path)
    return decoder_feeds(path)


@check(
    "llama_genai",
    GENAI,
    at_most(300),
    unfused,
    precision="fp32",
    kind="LlamaConfig",
    config=DECODER,
)
@check(
    "qwen3_genai_int4",
    GENAI,
    at_most(400),
    unfused,
    precision="int4",
    kind="Qwen3Config",
    config=DECODER,
)
@check(
    "mistral_genai_int4",
    GENAI,
    at_most(400),
    unfused,
    precision="int4",
    kind="MistralConfig",
    config=MISTRAL,
)
@check(
    "lfm2_genai",
    GENAI,
    at_most(340),
    unfused,
    precision="fp32",
    kind="Lfm2Config",
    config=LFM2,
)
@check(
    "smollm2_genai",
    _of(SMOLLM, GENAI),
    at_most(300),
    unfused,
    precision="fp32",
    repo=SMOLLM,
)
@check(
    "smollm2_genai_int4",
    _of(SMOLLM, GENAI),
    at_most(400),
    unfused,
    precision="int4",
    repo=SMOLLM,
)
@check(
    "qwen3_5_moe_genai_int4",
    GENAI,
    precision="int4",
    kind="Qwen3_5MoeConfig",
    config={"text_config": HYBRID, "vision_config": VISION},
)
def genai(path, precision, **model):
    """The model builder, with its defaults."""
    import transformers as tf
    from tokenizers import Tokenizer, models

    builder = package_dir("onnxruntime_genai") / "models" / "builder.py"
    sys.path.insert(0, str(builder.parent))
    with tempfile.TemporaryDirectory() as source:
        config = _save_source(source, **model)
        words = models.WordLevel({str(i): i for i in range(1024)}, unk_token="0")
        tf.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(words), bos_token="1", eos_token="2"
        ).save_pretrained(source)
        sys.argv = ["builder", "-i", source, "-o", str(path.parent), "-e", "cpu"]
        sys.argv += ["-p", precision, "-c", f"{source}/cache"]
        runpy.run_path(str(builder), run_name="__main__")
    if precision == "int4":
        without_int8_rounding(path, path.with_name("oracle.onnx"))
    text = config.get_text_config()
    return decoder_feeds(path, text.head_dim, getattr(text, "sliding_window", None))


@check("minilm_fused_fp16", OPTIMISER, all_in_layers, compare=HALF, base="minilm_fused")
@check("llama_fp16", TOOLS, one_attention_call, compare=HALF, base="llama")
def halved(path, base):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(base / "model.onnx"))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))
    return saved_feeds(base)


@check("llama_q4", TOOLS, one_attention_call, base="llama")
@check("llama_bnb4", TOOLS, base="llama", bnb=True)
def four_bits(path, base, bnb=False):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(base / "model.onnx")
    if bnb:
        quantiser = MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 64)
    else:
        quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))
    return saved_feeds(base)


@check("minilm_fused", OPTIMISER, at_most(190), all_in_layers, base="minilm")
def minilm_fused(path, base):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(base / "model.onnx"), "bert", 12, 384, opt_level=2)
    model.save_model_to_file(str(path))
    return saved_feeds(base)


@check(
    "minilm_fused_quantized",
    OPTIMISER,
    all_in_layers,
    compare=QUANTISED,
    base="minilm_fused",
)
def minilm_fused_quantized(path, base):
    from onnxruntime.quantization import quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(base / "model.onnx", path, extra_options=options)
    return saved_feeds(base)
