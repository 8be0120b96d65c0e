"""Small models whose layers each take and give their own state."""

import io
import warnings

import onnx
import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8
GROWING = {0: "batch", 1: "past"}


class Attention(nn.Module):
    parts = ("key", "value")

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, gain, key, value):
        key, value = torch.cat([key, self.k(x)], 1), torch.cat([value, self.v(x)], 1)
        weights = (self.q(x) @ key.transpose(1, 2) * gain).softmax(-1)
        return weights @ value, key, value


class Convolution(nn.Module):
    parts = ("conv",)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3)

    def forward(self, x, gain, state):
        x = torch.cat([state, x.transpose(1, 2)], 2)
        return self.conv(x).transpose(1, 2) * gain, x[:, :, -2:]


class Cross(nn.Module):
    """Also attends to a memory, which it only reads."""

    parts = ("key", "value", "memory")

    def __init__(self):
        super().__init__()
        self.own, self.q = Attention(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, gain, key, value, memory):
        x, key, value = self.own(x, gain, key, value)
        return (self.q(x) @ memory.transpose(1, 2)).softmax(-1) @ memory, key, value


class Stateless(nn.Linear):
    parts = ()

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, gain):
        return (super().forward(x),)


KINDS = {"a": Attention, "c": Convolution, "x": Cross, "s": Stateless}


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), KINDS[kind]()
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, gain, *state):
        h, *state = self.mixer(self.norm(x), gain, *state)
        return x + self.out(F.relu(h)), *state


class Stack(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.embed = nn.Linear(4, WIDTH)
        self.layers = nn.ModuleList(map(Layer, kinds))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, gain, state):
        x, gain, new = self.embed(x), gain.sigmoid(), {}
        for i, layer in enumerate(self.layers):
            parts = layer.mixer.parts
            x, *made = layer(x, gain, *(state[i, part] for part in parts))
            new |= {(i, part): y for part, y in zip(parts, made, strict=False)}
        return self.norm(x), new


class Decoder(nn.Module):
    """`kinds` has a letter for each layer. `gain` may come after the cache."""

    def __init__(self, kinds, by_part=False, gain_last=False, first=0):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.head = Stack(kinds), nn.Linear(WIDTH, 5)
        self.by_part, self.gain_last, self.first = by_part, gain_last, first

    @property
    def slots(self):
        layers = enumerate(self.model.layers)
        slots = [(i, part) for i, layer in layers for part in layer.mixer.parts]
        order = ["key", "value", "memory", "conv"]
        return sorted(slots, key=lambda s: order.index(s[1]) * self.by_part)

    def forward(self, x, *rest):
        gain, rest = (rest[-1], rest[:-1]) if self.gain_last else (rest[0], rest[1:])
        x, new = self.model(x, gain, dict(zip(self.slots, rest, strict=True)))
        return self.head(x), *(new[slot] for slot in self.slots if slot in new)

    def feeds(self, past, batch=2):
        """Random inputs; or, with no `past`, those that an empty cache stands for."""
        random = torch.Generator().manual_seed(past)
        x, gain = (torch.randn(*s, generator=random) for s in [(batch, 3, 4), (1,)])
        shapes = {"conv": (batch, WIDTH, 2), "memory": (batch, 5, WIDTH)}
        cache = {
            f"past.{i + self.first}.{part}": bool(past)
            * torch.randn(shapes.get(part, (batch, past, WIDTH)), generator=random)
            for i, part in self.slots
        }
        rest = cache | {"gain": gain} if self.gain_last else {"gain": gain} | cache
        return {"x": x} | rest

    def export(self):
        feeds, file = self.feeds(past=4), io.BytesIO()
        axes = {name: GROWING for name in feeds if name.endswith(("key", "value"))}
        axes |= {name: {0: "batch"} for name in feeds if name.endswith(("conv", "ory"))}
        axes["x"] = {0: "batch", 1: "length"}
        renewed = [n for n in feeds if n.endswith(("key", "value", "conv"))]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.eval(),
                tuple(feeds.values()),
                file,
                dynamo=False,
                input_names=list(feeds),
                output_names=["y", *(n.replace("past", "present") for n in renewed)],
                dynamic_axes=axes,
            )
        return onnx.load_from_string(file.getvalue())
