"""Sorts nodes so that each comes after its inputs."""

import heapq
from collections import defaultdict

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader.model import Node


def sort_nodes(nodes: list[Node]) -> list[Node]:
    """Keeps the file's order where it can, since that is the order of the source."""
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producer:
                raise InvalidModelError(
                    f"value {name!r} is defined twice, the second time by {node}; "
                    "export the model again"
                )
            producer[name] = index
    consumers = defaultdict(list)
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in producer:
                consumers[producer[name]].append(index)
                waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for consumer in consumers[index]:
            waiting[consumer] -= 1
            if waiting[consumer] == 0:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        # Walk back through unsorted producers until one comes round again.
        index, seen = next(i for i, count in enumerate(waiting) if count), set()
        while index not in seen:
            seen.add(index)
            earlier = (producer[n] for n in nodes[index].reads if n in producer)
            index = next(i for i in earlier if waiting[i])
        raise InvalidModelError(
            f"the graph has a cycle through {nodes[index]}; export the model again"
        )
    return order
