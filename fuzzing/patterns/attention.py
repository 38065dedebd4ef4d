"""Attention and rotary embeddings, spelled out as models do."""

import math

from fuzzing.builder import Builder, Shape, Value


def attention(b: Builder) -> None:
    batch = b.size()
    heads = b.pick(1, 2, b.fixed_size())
    queries = b.size()
    keys = b.pick(queries, b.size())
    width = b.pick(2, 4, b.fixed_size())
    leading = b.usually((batch, heads), (batch,), ())
    shared = b.usually(leading, tuple(b.pick(size, 1) for size in leading))
    query = b.input((*leading, queries, width))
    key = b.input((*shared, keys, width))
    value = b.input((*b.usually(shared, leading), keys, b.usually(width, 3)))
    if b.chance(0.25):
        mask = b.pick(None, b.input(_mask_shape(b, (*leading, queries, keys))), f"{_causal(query, key)}")
        options = b.pick(f"attn_mask={mask}", "is_causal=True")
        b.let(f"F.scaled_dot_product_attention({query}, {key}, {value}, {options}, scale={b.usually(None, 0.3, 2.0)})")
    else:
        _attend(b, query, key, value)


def self_attention(b: Builder) -> None:
    """A layer of BERT, from the norm before it to the sum after it."""
    heads = b.pick(1, 2, 4)
    width = b.pick(2, 4)
    hidden = heads * width
    x = b.input((b.size(), b.size(), hidden))
    x = b.let(f"F.layer_norm({x}, ({hidden},), {b.constant((hidden,))}, {b.constant((hidden,))})")
    leading = b.pick(f"{x}.shape[0], {x}.shape[1]", f"{x}.shape[0], -1")

    def project() -> Value:
        projected = b.let(f"F.linear({x}, {b.constant((hidden, hidden), scale=0.4)}, {b.constant((hidden,))})")
        return b.let(f"{projected}.view({leading}, {heads}, {width}).permute({b.usually('0, 2, 1, 3', '2, 0, 1, 3')})")

    context = _attend(b, project(), project(), project())
    merged = b.let(f"{context}.permute({b.usually('0, 2, 1, 3', '0, 1, 2, 3')}).reshape({leading}, {hidden})")
    b.either_way(b.let(f"F.linear({merged}, {b.constant((hidden, hidden))}, {b.constant((hidden,))})"), "+", x)


def _attend(b: Builder, query: Value, key: Value, value: Value) -> Value:
    root = b.usually(math.sqrt(b.fixed(query.shape[-1])), 3.0, -2.0, 0.5)
    place = b.pick("scores", "scores", "query", "both", "nowhere")
    left = query
    right = b.let(b.usually(f"{key}.transpose(-1, -2)", f"{key}.transpose(-1, -2)", f"{key}.clone()"))
    if place in ("query", "both"):
        left = b.either_way(query, "*", b.number(1 / root, query))
    if place == "both":
        right = b.either_way(right, "*", b.number(0.7, key))
    scores = b.let(f"{left} @ {right}")
    if place == "scores":
        scores = b.let(b.pick(f"{scores} / {b.number(root, scores)}", f"{scores} * {b.number(1 / root, scores)}"))
    weights = b.let(f"{_masked(b, scores, query, key)}.softmax({b.usually(-1, -2, 1)})")
    weights = b.usually(weights, f"({weights} * 2)", f"{weights}.transpose(-1, -2)", f"{weights}.nan_to_num()")
    return b.let(f"{weights} @ {value}")


def _masked(b: Builder, scores: Value, query: Value, key: Value) -> Value:
    match b.pick("none", "bias", "padding", "causal", "boolean"):
        case "bias":
            return b.either_way(scores, b.usually("+", "-", "*"), b.operand(_mask_shape(b, scores.shape)))
        case "padding" if scores.rank == 4:
            kept = b.input((scores.shape[0], scores.shape[-1]), "int64", low=0, high=b.usually(2, 3))
            penalty = b.usually(-10000.0, -1.0)
            return b.let(f"{scores} + (1.0 - {kept}.unsqueeze(1).unsqueeze(2).to({scores}.dtype)) * {penalty}")
        case "causal":
            hidden = b.let(f"~{_causal(query, key)}")
            filled = f"{scores}.masked_fill({hidden}, -torch.inf)"
            added = f"{scores} + torch.zeros_like({hidden}, dtype={scores}.dtype).masked_fill({hidden}, -torch.inf)"
            return b.let(b.pick(filled, added), infinite=True)
        case "boolean":
            return b.let(f"{scores}.masked_fill({b.input(_mask_shape(b, scores.shape), 'bool')}, {b.pick(-1e4, -1.0)})")
    return scores


def _causal(query: Value, key: Value) -> str:
    return f"(torch.arange({query}.shape[-2])[:, None] >= torch.arange({key}.shape[-2]))"


def _mask_shape(b: Builder, scores: Shape) -> Shape:
    return b.pick(scores, scores[-2:], b.broadcastable(scores), tuple(b.pick(size, 1) for size in scores))


def rotary(b: Builder) -> None:
    half = b.pick(1, 2, 2, 4)
    batch = b.size()
    heads = b.fixed_size()
    tokens = b.size()
    heads_first = b.chance(0.6)
    if heads_first and b.chance(0.5):
        x = b.let(f"{b.input((batch, tokens, heads, 2 * half))}.transpose(1, 2)")
    else:
        x = b.input((batch, heads, tokens, 2 * half) if heads_first else (batch, tokens, heads, 2 * half))
    rows = b.pick((tokens,), (batch, 1, tokens)) if heads_first else b.pick((tokens, 1), (batch, tokens, 1))
    angles = b.operand((*b.usually(rows, x.shape[:3], b.broadcastable(x.shape[:3])), b.usually(half, half, 1)))
    if b.chance(0.5):
        _rotate_by_halves(b, x, angles, half)
    else:
        _rotate_by_parts(b, x, angles, half)


def _rotate_by_halves(b: Builder, x: Value, angles: Value, half: int) -> None:
    repeated = f"torch.cat([{angles}, {angles}], -1)"
    table = b.let(b.usually(repeated, f"torch.cat([{angles}, -{angles}], -1)", f"{angles}.repeat_interleave(2, -1)"))
    first = b.let(f"{x}[..., :{half}]")
    second = b.let(f"{x}[..., {half}:]")
    parts = b.usually(f"-{second}, {first}", f"{second}, -{first}", f"-{first}, {second}", f"{second}, {first}")
    crossed = b.either_way(b.let(f"torch.cat([{parts}], -1)"), "*", f"{table}.sin()")
    b.either_way(b.either_way(x, "*", f"{table}.cos()"), b.usually("+", "-"), crossed)


def _rotate_by_parts(b: Builder, x: Value, angles: Value, half: int) -> None:
    is_interleaved = b.chance(0.5)
    cuts = ["0::2", "1::2"] if is_interleaved else [f":{half}", f"{half}:"]
    first, second = (b.let(f"{x}[..., {cut}]") for cut in b.usually(cuts, cuts[::-1]))
    cos = b.let(f"{angles}.cos()")
    sin = b.let(f"{angles}.sin()")
    real = b.let(f"{first} * {cos} {b.usually('-', '+')} {second} * {sin}")
    imaginary = b.let(b.usually(f"{first} * {sin} + {second} * {cos}", f"{first} * {cos} + {second} * {sin}"))
    parts = b.usually(f"[{real}, {imaginary}]", f"[{imaginary}, {real}]")
    is_stacked = b.usually(is_interleaved, not is_interleaved)
    b.let(f"torch.stack({parts}, {b.usually(-1, -2)}).flatten(3)" if is_stacked else f"torch.cat({parts}, -1)")


PATTERNS = {attention: 4, self_attention: 1.5, rotary: 3}
