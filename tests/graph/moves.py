"""The steps from which random graphs are made. A move takes a `Builder`, and may raise if its operands do not fit."""

from typing import Any, NamedTuple

import torch

END = 2**63 - 1
MOVES = []


class Node(NamedTuple):
    name: str
    value: Any


def move(weight=1):
    return lambda function: MOVES.extend([function] * weight) or function


def pick(g, kind=None, like=None):
    """A tensor, and more likely a recent one. `like` asks for the shape of another."""
    fitting = [
        n for n in g.pool if kind in (None, n.value.dtype) and (like is None or n.value.shape == like.value.shape)
    ]
    return g.draw.choice(fitting[-4:] if g.draw.random() < 0.4 else fitting)


def floats(g):
    return pick(g, torch.float32)


def integers(g):
    return pick(g, torch.int64)


def axis(g, x):
    return g.draw.randrange(-x.value.ndim, x.value.ndim)


def size(g, x, dim):
    return g("sym_size.int", x, dim % x.value.ndim)


def batch(g):
    return size(g, g.inputs["x"], 0)


def any_size(g):
    x = pick(g)
    return g.draw.choice([1, 2, 3]) if g.draw.random() < 0.4 else size(g, x, axis(g, x))


def now_and_then(g, usual, *others):
    return g.draw.choice(others) if g.draw.random() < 0.2 else usual


def feature(g):
    """The rows and the lengths of one feature, or now and then of two."""
    name = g.draw.choice("ab")
    return g.inputs[f"rows_{name}"], g.inputs[f"lengths_{now_and_then(g, name, 'a', 'b')}"]


def offsets(g, lengths):
    ends = g("cumsum", lengths, 0)
    if g.draw.random() < 0.5:
        return g("pad", ends, now_and_then(g, [1, 0], [0, 1]))
    return g("cat", [g("new_full", lengths, [1], now_and_then(g, 0, 1)), ends])


def edges(g, lengths):
    both = offsets(g, lengths)
    return g("slice.Tensor", both, 0, 0, -1), g("slice.Tensor", both, 0, 1, END)


def nudged(g, x):
    return g("add.Tensor", x, g.draw.choice([-1, 1])) if g.draw.random() < 0.2 else x


@move(2)
def unary(g):
    g(g.draw.choice(["relu", "neg", "abs", "sigmoid", "isnan", "square", "clone", "ones_like", "logical_not"]), pick(g))


@move(4)
def binary(g):
    op = g.draw.choice(["add", "sub", "mul", "lt", "ge", "gt", "le", "eq", "maximum", "minimum", "div"])
    first = pick(g)
    g(op if op.endswith("mum") else f"{op}.Tensor", first, pick(g, like=g.draw.choice([first, None])))


@move(3)
def with_number(g):
    op = g.draw.choice(["add.Tensor", "mul.Tensor", "rsub.Scalar", "lt.Scalar", "ge.Scalar", "clamp_min", "clamp_max"])
    g(now_and_then(g, op, "remainder.Scalar"), integers(g), g.draw.choice([-1, 0, 1, 2, 2**62, any_size(g)]))


@move()
def cast(g):
    x = pick(g)
    wanted = [torch.float32, torch.bool] + [torch.int64, torch.int32] * (not x.value.is_floating_point())
    g("_to_copy", x, dtype=g.draw.choice(wanted))


@move(2)
def choice(g):
    mask = pick(g, torch.bool)
    if g.draw.random() < 0.3:
        g("masked_fill.Scalar", pick(g), mask, 0)
    else:
        g("where.self", mask, pick(g, like=mask), pick(g))


@move(3)
def reduction(g):
    x, keeps = pick(g), g.draw.random() < 0.5
    op = g.draw.choice(["sum.dim_IntList", "mean.dim", "amax", "max.dim", "any.dim", "argmax", "prod.dim_int", "sum"])
    g(op, x, *[] if op == "sum" else [[axis(g, x)] if op[:3] in ("sum", "mea", "ama") else axis(g, x), keeps])


@move(2)
def along_an_axis(g):
    x = pick(g)
    op = g.draw.choice(["softmax.int", "cumsum", "sort", "flip", "roll", "topk", "diff", "unbind.int", "glu", "unfold"])
    dim = axis(g, x)
    g(
        op,
        x,
        *{"flip": [[dim]], "roll": [[1], [dim]], "topk": [1, dim], "diff": [1, dim], "unfold": [dim, 2, 1]}.get(
            op, [dim]
        ),
    )


@move(5)
def reshape(g):
    x = pick(g)
    sizes = g.draw.choice([[any_size(g) for _ in range(g.draw.randrange(3))], [size(g, x, axis(g, x))]])
    sizes.insert(g.draw.randint(0, len(sizes)), now_and_then(g, -1, any_size(g)))
    g("view", x, sizes)


@move(5)
def rearrange(g):
    x = pick(g)
    op = g.draw.choice(["transpose.int", "flatten.using_ints", "movedim.int", "unsqueeze", "squeeze.dim", "squeeze"])
    g(op, x, *[axis(g, x) for _ in range({"unsqueeze": 1, "squeeze.dim": 1, "squeeze": 0}.get(op, 2))])


@move(2)
def spread(g):
    x = pick(g)
    op = g.draw.choice(["expand", "repeat", "repeat_interleave.self_int", "expand_as"])
    sizes = [g.draw.choice([1 if op == "repeat" else -1, any_size(g)]) for _ in range(x.value.ndim)]
    sizes = [any_size(g)] * g.draw.randrange(2) + sizes
    g(op, x, *[sizes] if op in ("expand", "repeat") else [pick(g)] if op == "expand_as" else [any_size(g), axis(g, x)])


@move(4)
def cut(g):
    x = pick(g)
    start, end = g.draw.choice([0, 0, 1, -1, any_size(g)]), g.draw.choice([END, END, 1, -1, any_size(g)])
    op, *rest = g.draw.choice(
        [
            ("slice.Tensor", axis(g, x), start, end, now_and_then(g, 1, 2)),
            ("select.int", axis(g, x), g.draw.choice([0, -1])),
            ("chunk", 2, axis(g, x)),
            ("split.Tensor", any_size(g), axis(g, x)),
            ("pad", [g.draw.randint(-1, 1) for _ in range(g.draw.choice([2, 4]))]),
        ]
    )
    g(op, x, *rest)


@move(3)
def join(g):
    x = pick(g)
    g(g.draw.choice(["cat", "cat", "stack"]), [x, pick(g, like=g.draw.choice([x, None]))], axis(g, x))


@move(2)
def create(g):
    if g.draw.random() < 0.6:
        g("arange", now_and_then(g, any_size(g), g("python.add", any_size(g), 1), g("python.mul", batch(g), 2)))
    else:
        g("full", [any_size(g) for _ in range(g.draw.randrange(3))], now_and_then(g, 0, 1.5, any_size(g)))


@move(3)
def product(g):
    x, y = floats(g), floats(g)
    op = g.draw.choice(["matmul", "linear", "einsum", "cosine_similarity", "scaled_dot_product_attention", "weight"])
    if op == "weight":
        g("linear", x, g.weight(torch.randn(g.draw.randint(1, 3), x.value.shape[-1])))
    elif op == "einsum":
        first, second = ("".join(g.draw.sample("abcde"[: t.value.ndim + 1], t.value.ndim)) for t in (x, y))
        kept = "".join(letter for letter in sorted({*first, *second}) if g.draw.random() < 0.7)
        g(op, f"{first},{second}->{kept}", [x, y])
    else:
        g(op, x, y, *[pick(g, torch.float32, y)] * op.startswith("scaled"))


@move(2)
def product_of_alike(g):
    x = floats(g)
    y = g("transpose.int", pick(g, torch.float32, x), -1, -2)
    g("matmul", *g.draw.sample([x, y], 2))


@move(2)
def layer(g):
    x = floats(g)
    ones = g.weight(torch.ones(x.value.shape[1]))
    op, *rest = g.draw.choice(
        [
            ("layer_norm", list(x.value.shape[-g.draw.randint(1, 2) :])),
            ("batch_norm", None, None, *g.draw.choice([(ones, ones, False), (None, None, True)]), 0.1, 1e-2, False),
            ("conv1d", g.weight(torch.randn(2, x.value.shape[-2], 2)), None, [g.draw.randint(1, 2)], [1]),
            ("avg_pool1d", [2]),
            ("prelu", ones),
            ("triu",),
        ]
    )
    g(op, x, *rest)


@move()
def recurrent(g):
    x, is_first = floats(g), g.draw.random() < 0.5
    weights = [g.weight(torch.randn(6, width)) for width in (x.value.shape[2], 2)]
    state = g("zeros", [1, size(g, x, int(not is_first)), 2])
    g("gru.input", x, state, weights, False, 1, 0.0, False, False, is_first)


@move(4)
def read(g):
    x, index = pick(g), g.draw.choice([integers(g), integers(g), pick(g)])
    op = g.draw.choice(["index.Tensor", "index_select", "gather"])
    if op == "index.Tensor":
        g(op, x, g.draw.choice([[index], [None, index], [index, integers(g)], [index, None, integers(g)]]))
    else:
        g(op, x, axis(g, x), index)


@move(3)
def write(g):
    x, index = floats(g), integers(g)
    op = g.draw.choice(["index_add", "scatter_add", "index_put", "slice_scatter", "select_scatter", "copy"])
    dim = axis(g, x)
    if op == "index_put":
        g(op, x, g.draw.choice([[index], [None, index], [pick(g, torch.bool)]]), floats(g), True)
    elif op in ("index_add", "scatter_add"):
        g(op, x, dim, index, floats(g))
    else:
        g(op, x, floats(g), *{"copy": [], "select_scatter": [dim, 0]}.get(op, [dim, 0, any_size(g)]))


@move(2)
def last_of_padded(g):
    padded, count = g.inputs["padded"], g.draw.choice([g.inputs["count"], g.inputs["lengths_a"]])
    last, rows, length = g("sub.Tensor", count, 1), nudged(g, g("arange", batch(g))), size(g, padded, 1)
    if g.draw.random() < 0.7:
        last = g("clamp", last, now_and_then(g, 0, -1, None), now_and_then(g, g("python.sub", length, 1), length))
    if g.draw.random() < 0.5:
        g("index.Tensor", padded, [rows, last])
    else:
        places = g("add.Tensor", g("mul.Tensor", rows, now_and_then(g, length, 2)), last)
        g("index_select", g("view", padded, [-1, 2]), 0, places)


@move()
def end_of_bag(g):
    rows, lengths = feature(g)
    starts, ends = edges(g, lengths)
    places = nudged(g, g.draw.choice([starts, g("sub.Tensor", ends, 1)]))
    g("index.Tensor", rows, [g("clamp_min", places, 0) if g.draw.random() < 0.3 else places])


@move(2)
def pad_bags(g):
    rows, lengths = feature(g)
    starts, ends = (g("unsqueeze", edge, 1) for edge in edges(g, lengths))
    places = g("add.Tensor", starts, g("arange", any_size(g)))
    inside = g(now_and_then(g, "lt.Tensor", "le.Tensor", "ge.Tensor"), places, ends)
    places = g("where.ScalarOther", inside, nudged(g, g("add.Tensor", places, 1)), now_and_then(g, 0, 1, -1))
    g("index.Tensor", g("cat", [g("new_zeros", rows, [1, 2]), rows]), [places])


@move(2)
def sum_bags(g):
    rows, lengths = feature(g)
    owners, samples = nudged(g, g("repeat_interleave.Tensor", lengths)), batch(g)
    if g.draw.random() < 0.5:
        g("index_add", g("zeros", [samples, 2]), 0, owners, rows)
        return
    owners = g("where.ScalarOther", g("gt.Scalar", g.inputs["values_a"], 0), owners, now_and_then(g, samples, 0))
    sums = g("index_add", g("zeros", [g("python.add", samples, 1), 2]), 0, owners, rows)
    g("slice.Tensor", sums, 0, 0, now_and_then(g, samples, END))


@move(2)
def filter_bags(g):
    rows, lengths = feature(g)
    owners = g("repeat_interleave.Tensor", lengths)
    places = g("sub.Tensor", g("arange", size(g, rows, 0)), g("index.Tensor", edges(g, lengths)[0], [owners]))
    if g.draw.random() < 0.5:
        kept, lengths = g(now_and_then(g, "lt.Scalar", "le.Scalar", "ge.Scalar"), places, 2), g("clamp_max", lengths, 2)
    else:
        kept = g("gt.Scalar", g.inputs["values_a"], 0)
        counted = g("_to_copy", now_and_then(g, kept, g("logical_not", kept)), dtype=torch.int64)
        if g.draw.random() < 0.5:
            lengths = g("index_add", g("zeros_like", lengths), 0, owners, counted)
        else:
            lengths = g("diff", g("index.Tensor", offsets(g, counted), [offsets(g, lengths)]))
    rows = g("index.Tensor", rows, [kept])
    g("index_add", g("zeros", [batch(g), 2]), 0, g("repeat_interleave.Tensor", lengths), rows)


@move()
def unpad(g):
    padded, (rows, lengths) = g.inputs["padded"], feature(g)
    places = nudged(g, g("arange", size(g, padded, 1)))
    mask = g(now_and_then(g, "lt.Tensor", "le.Tensor", "gt.Tensor"), places, g("unsqueeze", lengths, 1))
    flat = g("index.Tensor", padded, [mask])
    g("repeat_interleave.self_Tensor", g.inputs["x"], g("sum.dim_IntList", mask, [1]), 0)
    g("add.Tensor", flat, rows)


@move()
def assertion(g):
    x, compare = pick(g), g.draw.choice(["lt", "le", "gt", "ge", "ne", "eq"])
    kind = g.draw.choice(["all", "any", "max", "min", "size"])
    test = size(g, x, axis(g, x)) if kind == "size" else g("item", g(kind, x))
    if kind not in ("all", "any"):
        test = g(g.draw.choice(["python.add", "python.sub"]), *g.draw.sample([test, g.draw.randrange(3)], 2))
        test = g(f"python.{compare}", *g.draw.sample([test, g.draw.choice([0, 1, 2, any_size(g)])], 2))
    g("_assert_scalar", test if test.value else g("python.sym_not", test), "")


@move()
def bag_lookup(g):
    name = g.draw.choice("ab")
    starts = g.draw.choice([edges(g, feature(g)[1])[0], g("mul.Tensor", g("arange", batch(g)), 2)])
    if starts.value[0] != 0 or not 0 < starts.value.max() <= len(g.inputs[f"values_{name}"].value):
        raise ValueError("PyTorch does not check all offsets")
    sums = g("embedding_bag", g.weight(torch.randn(4, 2)), g.inputs[f"values_{name}"], starts)
    g("neg", sums)
