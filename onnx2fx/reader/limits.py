"""Bounds that keep a small, hostile file from using up memory or time."""

from onnx2fx.errors import UnsupportedError

MAX_NODES = 1_000_000
MAX_EXPANDED_NODES = 250_000  # what all calls of local functions add up to
MAX_CALL_DEPTH = 64
MAX_SUBGRAPH_DEPTH = 30  # protobuf itself parses little more
MAX_RANK = 64
MAX_SPARSE_BYTES = 2**31  # all sparse tensors together, once they are dense
MAX_FOLDED_BYTES = 2**28  # for each pass that folds; the rest is computed when run
MAX_FIELDS = 5_000_000  # nodes, tensors and the like in one protobuf message


def past_limit(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"{problem}, which is past onnx2fx's limit; split or simplify the model"
    )


def too_many_nodes() -> UnsupportedError:
    return past_limit(f"the model has more than {MAX_NODES:,} nodes")


def too_much_expansion() -> UnsupportedError:
    return past_limit(f"its functions expand to more than {MAX_EXPANDED_NODES:,} nodes")


def too_deep() -> UnsupportedError:
    return past_limit(f"subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
