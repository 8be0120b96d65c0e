"""Text encoders."""

import shutil

from model_checks.comparisons import (
    Comparison,
    largest_error,
)
from model_checks.expectations import (
    at_most,
    fused,
    one_attention_call,
    parameters,
    same_parameters_as,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.edits import strip_names
from model_checks.toolkit.export import TEXT, export
from model_checks.toolkit.fetch import hub_file, pretrained
from model_checks.toolkit.samples import (
    text_feeds,
    token_feeds,
)
from model_checks.toolkit.weights import randomise

MINILM = Origin("Xenova/all-MiniLM-L6-v2", "published", light=True)
BERT = Origin("google-bert/bert-base-uncased", "pretrained")
ALBERT = Origin("albert/albert-base-v2", "pretrained")
MODERNBERT = Origin("answerdotai/ModernBERT-base", "pretrained")
PIIRANHA = Origin("Piiranha (DeBERTa-v3), transformers", "random", "reduced vocabulary")

ORIGINAL_NAMES = same_parameters_as("sentence-transformers/all-MiniLM-L6-v2")
# One unit in a weight's last place moves onnxruntime's own output by up to 4%.
QUANTISED = Comparison(largest_error, 0.08, "and node by node", node_by_node=True)


@check("minilm", MINILM, at_most(200), fused, ORIGINAL_NAMES, quick=True)
@check(
    "minilm_nameless",
    MINILM,
    at_most(140),
    fused,
    one_attention_call,
    quick=True,
    nameless=True,
)
@check(
    "minilm_quantized",
    MINILM,
    at_most(240),
    compare=QUANTISED,
    quick=True,
    file="model_quantized.onnx",
)
def minilm(path, file="model.onnx", nameless=False):
    repo = MINILM.source
    shutil.copyfile(hub_file(repo, f"onnx/{file}"), path)
    if nameless:
        strip_names(path)
    return text_feeds(repo)


@check("bert_base", BERT, at_most(220), fused, repo=BERT.source)
@check("bert_base_dynamo", BERT, at_most(220), fused, repo=BERT.source, dynamo=True)
@check(
    "albert_base_v2", ALBERT, at_most(190), parameters(11_683_584), repo=ALBERT.source
)
@check("modernbert_base", MODERNBERT, at_most(230), fused, repo=MODERNBERT.source)
@check(
    "modernbert_base_dynamo",
    MODERNBERT,
    fused,
    repo=MODERNBERT.source,
    dynamo=True,
)
def text_encoder(path, repo, dynamo=False):
    import transformers as tf

    modern = "Modern" in repo
    outputs = (
        ["last_hidden_state"] if modern else ["last_hidden_state", "pooler_output"]
    )
    feeds = text_feeds(repo, token_types=not modern)
    return export(
        path, pretrained(tf.AutoModel, repo), feeds, outputs, axes=TEXT, dynamo=dynamo
    )


@check("deberta_v3_token", PIIRANHA, fused)
def deberta_v3_token(path):
    """mDeBERTa-v3-base with 8,000 tokens in place of 251,000."""
    import transformers as tf

    config = tf.DebertaV2Config(
        vocab_size=8000,
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        num_labels=18,
    )
    # Past 128 tokens, positions are log-bucketed.
    feeds = token_feeds(8000, [(2, 16), (1, 160)])
    return export(
        path,
        randomise(tf.DebertaV2ForTokenClassification(config)),
        feeds,
        ["logits"],
        axes=TEXT,
    )
