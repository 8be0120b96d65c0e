"""Gets files from the Hugging Face Hub, from installed packages and from the user."""

import os
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from model_checks.cache import CHECKOUT
from model_checks.errors import UnavailableError


def hub_file(repo, file):
    from huggingface_hub import hf_hub_download

    with _downloading(f"{file} of {repo}"):
        return Path(hf_hub_download(repo, file))


def pretrained(cls, repo, **options):
    """A model or a configuration of transformers."""
    with _downloading(repo):
        return cls.from_pretrained(repo, **options)


def package_dir(name):
    return Path(find_spec(name).submodule_search_locations[0])


def local_file(name):
    """A model that has no download address here, and that isn't ours to commit."""
    folder = os.environ.get("ONNX2FX_MODEL_FILES") or CHECKOUT.parent / "shared/models"
    if not Path(folder, name).is_file():
        raise UnavailableError(
            f"{name} is absent; set ONNX2FX_MODEL_FILES to its folder"
        )
    return Path(folder, name)


@contextmanager
def _downloading(what):
    try:
        yield
    except OSError as error:  # the Hub's errors derive from it
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"can't download {what}: {reason}") from error
