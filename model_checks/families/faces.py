"""Face detection and recognition."""

import logging
import shutil

import onnx
import torch

from model_checks.comparisons import Comparison, largest_error
from model_checks.expectations import fixed, nothing_frozen
from model_checks.registry import Origin, check
from model_checks.toolkit.edits import sigmoid_as_exp
from model_checks.toolkit.export import BATCH, IMAGE, export, positional
from model_checks.toolkit.fetch import local_file, package_dir
from model_checks.toolkit.imports import skip_init
from model_checks.toolkit.runtime import saved_feeds
from model_checks.toolkit.samples import (
    photos,
    scenery,
)
from model_checks.toolkit.weights import calibrate

FACEXLIB = "facexlib==0.3.0"
ULTRA_LIGHT = Origin(
    "Linzaer's version-RFB-640, as in FaceONNX", "published", light=True
)
YUNET = Origin("YuNet, from libfacedetection.train", "published", light=True)
HALVED_YUNET = Origin("YuNet, onnxruntime's float16 tool", "published", light=True)
MEDIAPIPE = Origin(
    "MediaPipe BlazeFace, through tflite2onnx",
    "published",
    packages="mediapipe==0.10.21 tflite2onnx==0.4.1 tflite==2.18.0",
)
FACENET = Origin(
    "FaceNet, facenet-pytorch", "random", packages="facenet-pytorch==2.6.0"
)

# Under onnxruntime, the float16 file is itself 0.9% from the float32 one.
HALF = Comparison(largest_error, 0.01, "float16")


@check("face_detector_640", ULTRA_LIGHT, fixed("the priors", 17640), quick=True)
def face_detector(path):
    """Opset 9, with no node names, and with its weights listed as inputs."""
    shutil.copyfile(local_file("face_detector_640.onnx"), path)
    return [{"input": scenery(1, 480, 640) * 2 - 1}]


@check("yunet_320", YUNET, nothing_frozen, quick=True)
def yunet(path):
    """The second picture is nearly black, so its probabilities are all tiny."""
    shutil.copyfile(local_file("yunet_320.onnx"), path)
    sigmoid_as_exp(path, path.with_name("oracle.onnx"))
    return [
        {"input": 255 * torch.rand(1, 3, 320, 320)},
        {"input": scenery(1, 320, 320)},
    ]


@check("yunet_fp16", HALVED_YUNET, compare=HALF, base="yunet_320")
def yunet_fp16(path, base):
    """Float16 behind float32 ports. It can't hold the dark picture's probabilities."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(base / "model.onnx")
    onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
    return saved_feeds(base)[:1]


@check("mediapipe_face", MEDIAPIPE)
def mediapipe_face(path):
    """BlazeFace short range, with the real weights from MediaPipe's wheel."""
    import tflite2onnx

    source = (
        package_dir("mediapipe")
        / "modules/face_detection/face_detection_short_range.tflite"
    )
    # One warning per float16 weight.
    logging.getLogger("tflite2onnx").setLevel(logging.ERROR)
    tflite2onnx.convert(str(source), str(path))
    return [{"input": photos(1, 128, 128) * 2 - 1}]


@check(
    "retinaface_resnet50", Origin("RetinaFace, facexlib", "random", packages=FACEXLIB)
)
def retinaface_resnet50(path):
    skip_init("facexlib", "facexlib.detection")
    from facexlib.detection.retinaface import RetinaFace

    net = calibrate(
        RetinaFace("resnet50", device="cpu"), photos(6, 160, 160) * 255 - 115
    )
    feeds = [
        {"input": photos(1, 160, 160) * 255 - 115},
        {"input": photos(2, 120, 200, 1) * 255 - 115},
    ]
    return export(path, net, feeds, ["boxes", "scores", "landmarks"], positional, IMAGE)


def face_embedder(path, net, size):
    faces = photos(6, size, size) * 2 - 1
    calibrate(net, torch.cat([faces, faces.flip(2), faces.flip(3)]))
    return export(
        path,
        net,
        [{"input": faces[:1]}, {"input": faces[1:3]}],
        ["embedding"],
        positional,
        BATCH,
    )


@check("arcface_iresnet50", Origin("ArcFace, facexlib", "random", packages=FACEXLIB))
def arcface_iresnet50(path):
    skip_init("facexlib", "facexlib.recognition")
    from facexlib.recognition.arcface_arch import Backbone

    return face_embedder(path, Backbone(num_layers=50, drop_ratio=0.6, mode="ir"), 112)


@check("facenet", FACENET)
def facenet(path):
    skip_init("facenet_pytorch", "facenet_pytorch.models")
    from facenet_pytorch.models.inception_resnet_v1 import InceptionResnetV1

    return face_embedder(path, InceptionResnetV1(pretrained=None), 160)
