"""The count of what gives a machine away."""

import pytest

from model_checks.__main__ import main
from model_checks.signs import SIGNS, signs_in


def file(forward, cls="Model", members="pass", arguments="x"):
    return f"""
class Block(nn.Module):
    pass
class {cls}(nn.Module):
    def __init__(self):
        self.block, self.fc6 = None, None
        self.gate = Block()
        self.blocks = nn.ModuleList([Block()])
        {members}
    def forward(self, {arguments}):
        {forward}
"""


SHOWN = [
    ("numbered names", file("return self.block34(x) * 2")),
    ("numbered names", file("x1, x2, x3, x4, x5 = x")),
    ("numbered classes", file("pass", cls="ConcatBlock2")),
    ("numbered classes", file("pass", cls="ConvStackWithSigmoid")),
    ("wrappers", file("return self.MatMul(x)", cls="Projection")),
    ("wrappers", file("pass", members="self.conv = nn.Module()")),
    ("outside residuals", file("return self.blocks[1](x + self.gate(x))")),
    ("outside residuals", file("return self.blocks[0](x) + x[1:]", cls="Stage")),
    ("outside residuals", file("return self.gate(x.permute(0, 3, 1, 2), x)")),
    ("long methods", file("\n        ".join(["x = f(x)"] * 40))),
    ("long methods", file("pass", arguments=", ".join("abcdefghi"))),
    ("odd numbers", file("return x + -0.0995")),
    ("odd numbers", file("return x.sum() * 0.001953125")),
    ("odd numbers", file("return x[:1000000000]")),
    ("odd numbers", file("return x.clamp(min=-torch.inf)")),
    ("roundabout calls", file("return torch.cat([x, torch.cat([x, x])])")),
    ("roundabout calls", file("return x.index_put(self.indices.unbind(-1), x)")),
]
TYPED = [
    file("return self.blocks(x)"),
    file("x1, x2 = self.fc6(x).chunk(2)"),
    file("return x + self.gate(x)", cls="Layer"),
    file("return (x - 0.0995) * 0.125 * 0.044715"),
    file("return torch.cat([x, torch.cat([x, x], dim=1)], dim=2)"),
]


@pytest.mark.parametrize(("sign", "code"), SHOWN)
def test_each_fault_is_one_sign(sign, code):
    assert [*signs_in(code)] == [sign]


@pytest.mark.parametrize("code", TYPED)
def test_what_a_person_types_is_none(code):
    assert signs_in(code) == {}


def test_the_command_counts_the_signs_of_files(tmp_path, capsys):
    assert {sign for sign, _ in SHOWN} == SIGNS.keys()
    path = tmp_path / "model.py"
    path.write_text("".join(code for _, code in SHOWN))
    assert main(["signs", str(path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("7") and lines[-1].startswith("0 of 1")
