"""Einsum, attention and rotary positions."""

import numpy as np

from qir import ops
from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Const, Value, indexing, movement, products
from qir_frontends.builder.elementwise import add, apply, mul, scaled, sub
from qir_frontends.builder.movement import concat, reshape, strided_slice, transpose
from qir_frontends.builder.values import checked_size
from qir_frontends.onnx.table import Site, rule


@rule("Einsum")
def _einsum(site: Site, *operands: Value, equation: str) -> Value:
    return products.einsum(site.b, equation, operands)


def _split_heads(b: Builder, x: Value, heads: int) -> Value:
    """[batch, tokens, channels] as [batch, heads, tokens, each head's channels]."""
    return transpose(b, reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3)) if x.rank == 3 else x


def _join_heads(b: Builder, x: Value) -> Value:
    return reshape(transpose(b, x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


@rule("Attention")
def _attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value | None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Value:
    if any(cache):
        raise UnsupportedError("a cache of keys and values is not covered")
    b, flat = site.b, q.rank == 3
    k, v = (_split_heads(b, x, kv_num_heads) for x in (k, v))
    scores = products.attention_scores(b, _split_heads(b, q, q_num_heads), k, scale)
    if softcap:
        scores = scaled(b, apply(b, ops.Tanh(), scaled(b, scores, 1 / softcap)), softcap)
    if mask and mask.shape[-1] != k.shape[2]:
        raise UnsupportedError("a mask that is shorter than the keys is not covered")
    if max(left_window_size, right_window_size) >= 0:
        ahead = np.arange(scores.shape[3]) - np.arange(checked_size(scores.shape[2:])[0])[:, None]
        left, right = (np.inf if n < 0 else n for n in (left_window_size, right_window_size))
        scores = products.masked(b, scores, Const((ahead >= -left) & (ahead <= right)))
    y = products.attend(b, products.masked(b, scores, mask, causal=bool(is_causal)), v)
    return _join_heads(b, y) if flat else y


@rule("RotaryEmbedding")
def _rotary_embedding(
    site: Site,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    b, heads = site.b, _split_heads(site.b, x, num_heads)
    size = rotary_embedding_dim or heads.shape[-1]
    if positions:
        cos, sin = (indexing.gather(b, table, 0, positions) for table in (cos, sin))
    cos, sin = (movement.unsqueeze(table, [1]) for table in (cos, sin))
    halves = (
        (slice(0, size, 2), slice(1, size, 2))
        if interleaved
        else (slice(size // 2), slice(size // 2, size))
    )
    first, second = (strided_slice(b, heads, {3: half}) for half in halves)
    real = sub(b, mul(b, first, cos), mul(b, second, sin))
    imaginary = add(b, mul(b, first, sin), mul(b, second, cos))
    y = concat(b, [real, imaginary, strided_slice(b, heads, {3: slice(size, None)})], 3)
    if interleaved:
        pairs = np.arange(size).reshape(2, -1).T.ravel()
        y = movement.take(b, y, 3, np.append(pairs, np.arange(size, y.shape[3])))
    return _join_heads(b, y) if x.rank == 3 else y
