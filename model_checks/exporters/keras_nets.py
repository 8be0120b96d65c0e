"""Keras 3 networks, through tf2onnx."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
_RANDOM = np.random.default_rng(0)


def mobilenetv2(path):
    return _classifier(path, keras.applications.MobileNetV2)


def resnet50(path):
    return _classifier(path, keras.applications.ResNet50)


def unet(path):
    def block(x, width):
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = image = keras.Input((None, None, 3), name="image")
    skips = []
    for width in (16, 32, 64):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for width in (64, 32, 16):
        if width == 16:
            x = layers.UpSampling2D(interpolation="bilinear")(x)
        else:
            x = layers.Conv2DTranspose(width, 3, 2, padding="same")(x)
        x = block(layers.Concatenate()([x, skips.pop()]), width)
    net = keras.Model(image, layers.Conv2D(4, 1, activation="softmax")(x))
    return _export(path, net, _uniform(2, 64, 64, 3), _uniform(1, 96, 128, 3))


def bilstm_text(path):
    net = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="ids"),
            layers.Embedding(1000, 32),
            layers.Bidirectional(layers.LSTM(48, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(24)),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    return _export(path, net, _tokens(2, 12), _tokens(3, 20))


def masked_lstm(path):
    net = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", name="ids"),
            layers.Embedding(1000, 32, mask_zero=True),
            layers.LSTM(48),
            layers.Dense(5, activation="softmax"),
        ]
    )
    padded = _tokens(2, 12)
    padded[1, 7:] = 0
    return _export(path, net, padded, _tokens(3, 20))


def conv_gru(path):
    net = keras.Sequential(
        [
            keras.Input((None, 8), name="series"),
            layers.Conv1D(32, 5, padding="causal", activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling1D(2),
            layers.GRU(32, return_sequences=True),
            layers.GRU(16),
            layers.Dense(3),
        ]
    )
    return _export(path, net, _uniform(2, 24, 8), _uniform(3, 41, 8))


def transformer(path):
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(1000, 64)(ids)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        hidden = layers.Dense(128, activation="gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(64)(hidden))
    net = keras.Model(ids, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    return _export(path, net, _tokens(2, 12), _tokens(3, 20))


def _classifier(path, application):
    net = application(weights=None, input_shape=(224, 224, 3))
    # As made, no probability would reach 1/255, the step of a quantised output.
    net.layers[-1].kernel.assign(net.layers[-1].kernel * 4)
    return _export(path, net, _blotches(2), _blotches(1))


def _export(path, net, *samples):
    """Give constant weights distinct values, and calibrate BatchNorm on a sample."""
    for weight in net.weights:
        if weight.name == "gamma":
            weight.assign(_RANDOM.uniform(0.5, 1.2, weight.shape))
        elif weight.name in ("beta", "bias"):
            weight.assign_add(_RANDOM.normal(0, 0.1, weight.shape))
        elif weight.name == "embeddings":  # as made, they hardly move the output
            weight.assign(_RANDOM.normal(0, 1, weight.shape))
    norms = [each for each in net.layers if isinstance(each, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    net(samples[0], training=True)
    for norm in norms:
        variance = norm.moving_variance
        variance.assign(variance * _RANDOM.uniform(1, 1.3, variance.shape) + 0.01)
    net.export(str(path), format="onnx", opset_version=17, verbose=False)
    return samples


def _uniform(*shape):
    return _RANDOM.random(shape, np.float32)


def _blotches(batch):
    """Pictures that differ after pooling, as pictures of noise don't."""
    grids = [
        keras.ops.image.resize(_uniform(batch, cells, cells, 3), (224, 224))
        for cells in (2, 7, 224)
    ]
    return 255 * np.mean(grids, axis=0)


def _tokens(*shape):
    return _RANDOM.integers(1, 1000, shape, np.int32)
