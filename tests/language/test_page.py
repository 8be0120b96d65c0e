"""Runs the manual's page on language models, with a tiny Llama for SmolLM2."""

import re
import sys
from pathlib import Path

import pytest
import torch

from tests.language import llama

PAGE = Path(__file__).parents[2] / "docs" / "language-models.md"
BLOCK = r"<!-- run by tests/language/test_page.py -->\n```python\n(.*?)```"
QUESTION = "Who keeps the lighthouse?"


def save_tokenizer(folder, code):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    [facts] = re.findall(r"FACTS = \{.*?\}", code, re.S)
    words = ["<end>", "<unknown>", *sorted({*re.findall(r"\w+|[?.,]", facts)})]
    words += [f"word{index}" for index in range(len(words), llama.VOCABULARY)]
    splitter = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>")
    )
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        eos_token="<end>",
        pad_token="<end>",
        chat_template="{{ messages[0].content }} word63",
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page's variables, once it has run."""
    pytest.importorskip("peft")
    code = "\n".join(re.findall(BLOCK, PAGE.read_text(encoding="utf-8"), re.S))
    folder, variables = tmp_path_factory.mktemp("page"), {}
    save_tokenizer(folder / "smollm2_onnx", code)
    (folder / "smollm2_onnx" / "model.onnx").write_bytes(llama.exported())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        exec(compile(code, str(PAGE), "exec"), variables)
        yield variables
        del sys.modules["smollm2"]


def reply_of(net, page):
    tokenizer = page["tokenizer"]
    ids = tokenizer(page["chat"](QUESTION), return_tensors="pt").input_ids
    ends = {"eos_token_id": 0, "pad_token_id": 0}
    tokens = net.generate(input_ids=ids, max_new_tokens=30, **ends)[0, ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def loss_of(net, page):
    with torch.no_grad():
        return net(**page["collate"](page["examples"])).loss


def test_it_generates_what_the_original_does(page):
    assert len(page["before"].split()) > 5
    assert page["before"] == reply_of(llama.original(), page)


@pytest.mark.parametrize("folder", ["adapter", "trainer_adapter"])
def test_the_adapter_teaches_the_original_too(page, folder):
    from peft import PeftModel

    net = PeftModel.from_pretrained(llama.original(), folder)
    assert loss_of(net, page) < 0.6 * loss_of(llama.original(), page)


def test_the_tuned_and_merged_models_answer_alike(page):
    from peft import PeftModel

    wanted = reply_of(PeftModel.from_pretrained(llama.original(), "adapter"), page)
    assert page["before"] != page["after"] == wanted
    assert page["generate"](page["merged"], QUESTION) == wanted
    again = PeftModel.from_pretrained(page["smollm2"].load(), "adapter")
    assert page["generate"](again, QUESTION) == wanted
