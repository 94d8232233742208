"""Op specs for tests, and their kernels."""

from tvm_stack.ops import Attention, Heads


def attention_op(heads, kv_heads, dim, kv_dtype="float16", **options):
    """Q, K and V lie side by side in one source, as after a fused projection, but for a cross Q."""
    width = (heads + 2 * kv_heads) * dim
    starts = [(heads, 0), (kv_heads, heads), (kv_heads, heads + kv_heads)]
    q, k, v = (Heads(n, width, at * dim, dim) for n, at in starts)
    q = Heads(heads, heads * dim, 0, dim) if options.get("cross") else q
    return Attention(q, k, v, dim, dim**-0.5, kv_dtype, **options)


def scan_op(kind, heads, key_heads, key_dim, value_dim, **options):
    """Q, K and V lie side by side in one source, as after a convolution."""
    keys = key_heads * key_dim
    width = 2 * keys + heads * value_dim
    q, k = (Heads(key_heads, width, offset, key_dim) for offset in (0, keys))
    return kind(q, k, Heads(heads, width, 2 * keys, value_dim), key_dim, value_dim, **options)


def make_kernel(templates, template, spec):
    """Tests name a matrix's pack and an attention's page write by the spec that they serve."""
    if template == "pack":
        return templates.pack(spec)
    return templates.kernel(spec.for_writing if template == "write_pages" else spec)
