"""Flax through jax2onnx: no scopes, and a permute around each layer."""

from model_checks.expectations import at_most, fused, nothing_frozen, one_attention_call
from model_checks.registry import Origin, check
from model_checks.toolkit.elsewhere import export_elsewhere

FLAX = Origin("Flax, jax2onnx", "random", light=True, exporter="jax")


@check("flax_resnet", FLAX, nothing_frozen, net="resnet")
@check(
    "flax_transformer",
    FLAX,
    nothing_frozen,
    at_most(100),
    fused,
    one_attention_call,
    net="transformer",
)
def flax(path, net):
    return export_elsewhere(path, FLAX, "flax_nets", net)
