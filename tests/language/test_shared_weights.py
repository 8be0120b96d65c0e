"""Runs the manual's page on files that share weights, and trains the original alike."""

import copy
import re
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F

from tests.recover import seq2seq
from tests.support import arguments, assert_same, run_onnxruntime

PAGE = Path(__file__).parents[2] / "docs" / "shared-weights.md"
BLOCK = r"<!-- run by tests/language/test_shared_weights.py -->\n```python\n(.*?)```"


def trained_original(batches):
    encoder, decoder = model = torch.nn.ModuleList(copy.deepcopy(seq2seq.original()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for source, target in batches:
        optimizer.zero_grad()
        logits = decoder(target[:, :-1], encoder(source))[0]
        F.cross_entropy(logits.mT, target[:, 1:]).backward()
        optimizer.step()
    return model


def test_every_file_ends_up_as_the_trained_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("export").mkdir()
    for name, model in seq2seq.files().items():
        onnx.save(model, f"export/{name}.onnx")
    seeded = torch.Generator().manual_seed(0)
    batches = torch.randint(seq2seq.WORDS, (8, 2, 4, 5), generator=seeded)
    page = {"batches": batches}
    exec("\n".join(re.findall(BLOCK, PAGE.read_text(encoding="utf-8"), re.S)), page)

    encoder, decoder = original = trained_original(batches)
    assert len([*page["model"].parameters()]) == len([*original.parameters()])
    first, later = seq2seq.feeds(past=0), seq2seq.feeds(past=3)
    inputs = arguments(seq2seq.files()["decoder_model_merged"], later)[:-1]
    start = arguments(seq2seq.files()["decoder_model"], first)
    cases = [
        ("encoder_model", first, encoder(start[0])),
        ("decoder_model", first, decoder(*start)[0]),
        ("decoder_with_past_model", later, decoder(*inputs)[0]),
        ("decoder_model_merged", first, decoder(*start)[0]),
        ("decoder_model_merged", later, decoder(*inputs)[0]),
    ]
    for name, given, wanted in cases:
        tuned = onnx.load(f"tuned/{name}.onnx")
        given = {port.name: given[port.name] for port in tuned.graph.input}
        assert_same(wanted.detach(), run_onnxruntime(tuned, given)[:1], atol=2e-4)
        stale = run_onnxruntime(seq2seq.files()[name], given)[0]
        assert abs(wanted.detach().numpy() - stale).max() > 1e-2
