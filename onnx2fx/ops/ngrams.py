"""TfIdfVectorizer, on token ids."""

import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.registry import op
from onnx2fx.runtime.ngrams import count_ngrams, zero_counts


@op("TfIdfVectorizer")
def tf_idf(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Tensor:
    if pool_strings:
        raise UnsupportedError("PyTorch has no string tensors")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise InvalidModelError(f"mode can't be {mode!r}")
    width = max(ngram_indexes) + 1
    result = call(zero_counts, x, width)
    result.typed(torch.float32, x.shape and [*x.shape[:-1], width])
    ends, first = (*ngram_counts[1:], len(pool_int64s)), 0
    for length, (start, end) in enumerate(zip(ngram_counts, ends, strict=True), 1):
        part = slice(first, first := first + (end - start) // length)
        if start == end or not min_gram_length <= length <= max_gram_length:
            continue
        pool = torch.tensor(pool_int64s[start:end], device="cpu").view(-1, length)
        counts = call(count_ngrams, x, constant(pool), max_skip_count)
        counts = counts.clamp(max=1) if mode == "IDF" else counts
        if weights and mode != "TF":
            counts = counts * constant(
                torch.tensor(weights[part], dtype=torch.float32, device="cpu")
            )
        places = constant(torch.tensor(ngram_indexes[part], device="cpu"))
        result = result.index_add(-1, places, counts).like(result)
    return result
