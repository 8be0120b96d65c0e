"""torchvision's models, through the TorchScript exporter."""

from model_checks.comparisons import rows_in_any_order
from model_checks.expectations import at_most, fused
from model_checks.registry import Origin, check
from model_checks.toolkit.export import BATCH, export, positional
from model_checks.toolkit.samples import imagenet, photos
from model_checks.toolkit.weights import calibrate, randomise

TORCHVISION = Origin("torchvision", "random")


@check("tv_densenet121", TORCHVISION, at_most(170), model="densenet121")
@check("tv_swin_t", TORCHVISION, at_most(300), fused, model="swin_t")
def classifier(path, model):
    import torchvision

    net = calibrate(torchvision.models.get_model(model), imagenet(4, 224, 224))
    feeds = [{"images": imagenet(1, 224, 224)}, {"images": imagenet(2, 224, 224, 1)}]
    return export(path, net, feeds, ["logits"], positional, BATCH)


@check("tv_fasterrcnn_mobile", TORCHVISION, compare=rows_in_any_order)
def faster_rcnn(path):
    """With its resizing, anchors, RoiAlign and NonMaxSuppression."""
    from torchvision.models import detection

    net = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=5
    )
    randomise(net)
    calibrate(net.backbone, net.transform(photos(4, 320, 320))[0].tensors)
    feeds = [{"images": photos(1, 320, 320)}, {"images": photos(1, 288, 352, 1)}]
    outputs = ["boxes", "labels", "scores"]

    def call(m, images):
        [found] = m(images)
        return tuple(found[name] for name in outputs)

    return export(path, net, feeds, outputs, call, {2: "height", 3: "width"})
