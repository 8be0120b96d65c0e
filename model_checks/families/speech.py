"""Speech: synthesis, enhancement, detection and recognition."""

import json
import shutil

import torch

from model_checks.comparisons import (
    Comparison,
    length_error,
    rms_error,
    spectrogram_error,
)
from model_checks.expectations import fixed, recurrent
from model_checks.registry import Origin, check
from model_checks.toolkit.edits import cut_at
from model_checks.toolkit.export import BATCH, TEXT, export
from model_checks.toolkit.fetch import hub_file, local_file, package_dir, pretrained
from model_checks.toolkit.samples import (
    vowel,
)

KOKORO = Origin("onnx-community/Kokoro-82M-v1.0-ONNX", "published", light=True)
PIPER = Origin("rhasspy/piper-voices, ljspeech medium", "published", light=True)
SILERO = Origin("silero-vad", "published", packages="silero-vad==6.3", light=True)
GTCRN = Origin("GTCRN, simplified", "published", light=True)
WHISPER = Origin("openai/whisper-tiny", "pretrained")

PHONEMES = ["həlˈoʊ wˈɜːld.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps."]  # noqa: RUF001

# The waveform's phase is chaotic. With its optimisations on, onnxruntime's own
# spectrogram moves by 0.34, and a wrong phase in one bin moves it by 0.63.
# A weight's last bit moves the quantised length by 6%.
SPECTROGRAM = Comparison(
    spectrogram_error,
    0.34 * 1.5,
    "log spectrogram, and node by node",
    node_by_node=True,
)
LENGTH = Comparison(
    length_error, 0.06 * 2, "length, and node by node", node_by_node=True
)
# In Piper's worst sample, onnxruntime's own two modes differ by 1.3e-4.
RMS = Comparison(rms_error, remark="rms, and node by node", node_by_node=True)


@check("kokoro", KOKORO, compare=SPECTROGRAM)
@check(
    "kokoro_encoder", KOKORO, until=["/encoder/F0_proj/Conv", "/encoder/N_proj/Conv"]
)
@check("kokoro_quantized", KOKORO, compare=LENGTH, file="model_quantized.onnx")
def kokoro(path, file="model.onnx", until=()):
    """The style vector is random, since the voice files are not always available."""
    repo = KOKORO.source
    shutil.copyfile(hub_file(repo, f"onnx/{file}"), path)
    if until:
        cut_at(path, *until)
    vocab = json.loads(hub_file(repo, "tokenizer.json").read_bytes())["model"]["vocab"]
    return [
        {
            "input_ids": torch.tensor([[0, *(vocab[c] for c in text), 0]]),
            "style": 0.1 * torch.randn(1, 256),
            "speed": torch.tensor([speed]),
        }
        for text, speed in zip(PHONEMES, (1.0, 1.2), strict=True)
    ]


@check("piper", PIPER, compare=RMS)
def piper(path):
    """Both noise scales are 0, so RandomNormalLike has no effect."""
    repo, file = (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    )
    shutil.copyfile(hub_file(repo, file), path)
    table = json.loads(hub_file(repo, file + ".json").read_bytes())["phoneme_id_map"]
    rows = [[table[c][0] for c in "_".join(f"^{text}$")] for text in PHONEMES]
    scales = torch.tensor([0.0, 1.0, 0.0])
    return [
        {
            "input": torch.tensor([r]),
            "input_lengths": torch.tensor([len(r)]),
            "scales": scales,
        }
        for r in rows
    ]


@check(
    "silero_vad",
    SILERO,
    recurrent(torch.nn.LSTMCell, torch.nn.LSTMCell),
    quick=True,
    file="silero_vad.onnx",
    rates=(16000, 8000),
)
@check(
    "silero_vad_op15",
    SILERO,
    recurrent(torch.nn.LSTMCell),
    file="silero_vad_16k_op15.onnx",
    rates=(16000, 16000),
)
def silero(path, file, rates):
    """The two sample rates take the two branches of the top-level If."""
    shutil.copyfile(package_dir("silero_vad") / "data" / file, path)
    return [
        {
            "input": torch.stack(
                [vowel(576 * rate // 16000, rate, 120.0 + 40 * i) for i in range(batch)]
            ),
            "state": torch.zeros(2, batch, 128)
            if batch == 1
            else 0.1 * torch.randn(2, batch, 128),
            "sr": torch.tensor(rate),
        }
        for batch, rate in zip((1, 3), rates, strict=True)
    ]


@check("gtcrn", GTCRN, quick=True)
def gtcrn(path):
    """One frame of a stream. ScatterND updates its caches."""
    shutil.copyfile(local_file("gtcrn.onnx"), path)
    shapes = {
        "mix": (1, 257, 1, 2),
        "conv_cache": (2, 1, 16, 16, 33),
        "tra_cache": (2, 3, 1, 1, 16),
        "inter_cache": (2, 1, 33, 16),
    }
    return [{name: torch.rand(shape) for name, shape in shapes.items()}]


@check("whisper_tiny", WHISPER, fixed("the sinusoidal table", 1500))
def whisper(path):
    """The encoder and the decoder in one graph, with no cache."""
    import transformers as tf

    net = pretrained(
        tf.WhisperForConditionalGeneration, WHISPER.source, use_cache=False
    )
    extractor = pretrained(tf.WhisperFeatureExtractor, WHISPER.source)
    sounds = [vowel(48000, 16000, pitch).numpy() for pitch in (110.0, 180.0, 240.0)]
    features = extractor(
        sounds, sampling_rate=16000, return_tensors="pt"
    ).input_features
    start = [50258, 50259, 50359, 50363]  # transcribe English, without timestamps
    texts = torch.tensor([start] * 2), torch.tensor([[*start, 440, 1702, 6292]])
    feeds = [
        {
            "input_features": x,
            "decoder_input_ids": ids,
            "decoder_attention_mask": torch.ones_like(ids),
        }
        for x, ids in zip(features.split(2), texts, strict=True)
    ]
    axes = dict.fromkeys(feeds[0], TEXT) | {"input_features": BATCH}
    return export(path, net, feeds, ["logits"], axes=axes)
