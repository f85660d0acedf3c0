"""Builds random graphs from ordinary operators, some of which mix samples, and holds the proof to what they compute.

`python -m tests.graph.random_graphs FIRST LAST` tries a range of seeds, and prints how often each operator was proved.
"""

import random
import sys
from collections import Counter
from typing import NamedTuple

import torch

from coldrow.bundle.manifest import DenseSpec, EmbeddingSpec, FeatureSpec, Manifest, TableSpec, TensorSpec
from coldrow.graph.operators import find_operator
from coldrow.graph.program import decode, substitute
from coldrow.graph.sample_axis.polynomials import varies
from coldrow.graph.sample_axis.proof import prove
from coldrow.graph.sample_axis.values import Tensor
from coldrow.graph.stored import Graph, GraphInput, GraphNode

from .moves import MOVES, Node

INPUTS = [
    *(GraphInput(name=name, kind="dense", source=name) for name in ("x", "padded", "count")),
    *(GraphInput(name=f"{kind}_{f}", kind=kind, source=f) for f in "ab" for kind in ("rows", "values", "lengths")),
]
MANIFEST = Manifest.model_construct(
    tables=[TableSpec.model_construct(name="t", dim=2)],
    features=[FeatureSpec(name=name, example_length=2.0) for name in "ab"],
    embeddings=[EmbeddingSpec(name=name, feature=name, table="t", pooling="none") for name in "ab"],
    dense=DenseSpec.model_construct(
        inputs=[
            TensorSpec(name="x", dtype="float32", shape=[-1, 4]),
            TensorSpec(name="padded", dtype="float32", shape=[-1, -2, 2]),
            TensorSpec(name="count", dtype="int64", shape=[-1]),
        ],
        outputs=[],
    ),
)
_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError, AttributeError)
_MOST_ELEMENTS = 4096


def sample(draw, length, rules=()):
    """The inputs for one sample. A few floats are not finite, so that a weight of 0 hides no mixing."""

    def floats(*shape):
        values = [draw.choice([torch.nan, torch.inf]) if draw.random() < 0.01 else draw.gauss(0, 1) for _ in range(8)]
        return torch.tensor(draw.choices(values, k=torch.Size(shape).numel())).reshape(shape)

    lengths = {name: draw.randrange(5) for name in "ab"}
    lengths |= {r.feature: draw.randint(r.shortest, r.shortest + 3 if r.longest is None else r.longest) for r in rules}
    lengths |= {rule.feature: lengths[rule.as_long_as] for rule in rules if rule.as_long_as}
    inputs = {"x": floats(1, 4), "padded": floats(1, length, 2), "count": torch.tensor([draw.randint(0, length)])}
    for name, count in lengths.items():
        inputs[f"rows_{name}"], inputs[f"lengths_{name}"] = floats(count, 2), torch.tensor([count])
        inputs[f"values_{name}"] = torch.tensor([draw.randrange(4) for _ in range(count)], dtype=torch.int64)
    return inputs


def joined(requests):
    return {name: torch.cat([request[name] for request in requests]) for name in requests[0]}


class Builder:
    """Keeps the calls that run on one batch. That batch's sizes are small and alike, so that wrong calls run too."""

    def __init__(self, draw):
        self.draw, self.nodes, self.weights = draw, [], {}
        samples = [sample(draw, 3) for _ in range(draw.choice([2, 3, 4]))]
        if draw.random() < 0.5:
            samples = [s | {f"{kind}_b": s[f"{kind}_a"] for kind in ("rows", "values", "lengths")} for s in samples]
        self.inputs = {name: Node(name, value) for name, value in joined(samples).items()}
        self.pool = list(self.inputs.values())

    def __call__(self, op, *args, **kwargs):
        op = op if op.startswith("python.") else f"aten.{op if '.' in op else op + '.default'}"
        value = find_operator(op)(*_live(list(args)), **{key: _live(item) for key, item in kwargs.items()})
        if isinstance(value, torch.Tensor) and (value.numel() > _MOST_ELEMENTS or value.ndim > 5):
            raise ValueError("too large")
        node, kwargs = Node(f"n{len(self.nodes)}", value), {key: _stored(item) for key, item in kwargs.items()}
        self.nodes.append(GraphNode(name=node.name, op=op, args=_stored(list(args)), kwargs=kwargs))
        if isinstance(value, torch.Tensor):
            self.pool.append(node)
        elif isinstance(value, list | tuple):
            return self("python.getitem", node, self.draw.randrange(len(value)))
        return node

    def weight(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return Node(name, value)

    def graph(self, moves):
        for _ in range(moves):
            try:
                self.draw.choice(MOVES)(self)
            except _ERRORS:
                continue
        return Graph(inputs=INPUTS, nodes=self.nodes, outputs=[])


def _live(argument):
    if isinstance(argument, list):
        return [_live(item) for item in argument]
    return argument.value if isinstance(argument, Node) else argument


def _stored(argument):
    if isinstance(argument, list):
        return [_stored(item) for item in argument]
    if isinstance(argument, torch.dtype):
        return {"dtype": str(argument).removeprefix("torch.")}
    return {"value": argument.name} if isinstance(argument, Node) else argument


def run(program, inputs):
    """Every value that can be computed from the inputs, by its name."""
    values = dict(inputs)
    for step in program.steps:
        try:
            kwargs = {key: substitute(item, lambda ref: values[ref.name]) for key, item in step.kwargs.items()}
            values[step.name] = step.operator(*substitute(step.args, lambda ref: values[ref.name]), **kwargs)
        except (KeyError, *_ERRORS):
            continue
    return values


class Tally(NamedTuple):
    compared: Counter  # By operator, the proved values that were compared.
    refused: Counter


def check(seed, tally, moves=25):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    builder = Builder(draw)
    graph = builder.graph(moves)
    proof, program = prove(graph, builder.weights, MANIFEST), decode(graph, builder.weights, torch.device("cpu"))
    tally.refused.update(n.op for n in graph.nodes if n.name not in proof.values)
    for count in (2, 3, 4):
        length = draw.randint(proof.smallest_free_size, 4)
        sizes = [draw.choice([proof.fewest_samples] * 3 + [2]) for _ in range(count)]
        requests = [joined([sample(draw, length, proof.merge_rules) for _ in range(size)]) for size in sizes]
        merged, alone = run(program, joined(requests)), [run(program, request) for request in requests]
        for node in graph.nodes:
            claim = proof.values.get(node.name)
            if node.op == "aten._assert_scalar.default" and node.name in proof.values and node.name in merged:
                tested = node.args[0]["value"]
                assert all(lone.get(tested, True) for lone in alone), f"Seed {seed}:\n{_history(graph, node)}"
                tally.compared[node.op] += 1
            if isinstance(claim, Tensor) and all(node.name in values for values in (merged, *alone)):
                try:
                    _hold(claim, merged[node.name], [values[node.name] for values in alone])
                except (AssertionError, *_ERRORS) as error:
                    raise AssertionError(f"Seed {seed}: {claim} is wrong.\n{_history(graph, node)}") from error
                tally.compared[node.op] += 1


def _hold(claim, merged, alone):
    assert merged.dtype == claim.dtype or (merged.is_floating_point() and claim.dtype.is_floating_point)
    assert all(size == dim for size, dim in zip(merged.shape, claim.shape, strict=True) if isinstance(dim, int))
    if claim.shift != 0:
        return  # The values that are read at these positions are compared.
    if claim.axis is None:
        for lone in alone:
            _assert_close(merged, lone)
        return
    alone = [lone[None] if claim.may_lose_axis and lone.ndim < merged.ndim else lone for lone in alone]
    run, *others = claim.shape[claim.axis].runs
    if not others and isinstance(run.repeats, int):
        pieces = zip(*(lone.tensor_split(run.repeats, claim.axis) for lone in alone), strict=True)
        _assert_close(merged, torch.cat([piece for repeat in pieces for piece in repeat], claim.axis))
    elif all(varies(run.size) for run in (run, *others)):
        _assert_close(merged.flatten().sort().values, torch.cat([lone.flatten() for lone in alone]).sort().values)


def _assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert torch.allclose(actual.double(), expected.double(), rtol=1e-3, atol=1e-3, equal_nan=True), (actual, expected)


def _history(graph, last):
    """The calls that lead to a node."""
    lines, wanted = [], repr(last.name)
    for node in reversed(graph.nodes):
        if repr(node.name) in wanted:
            lines.append(f"{node.name} = {node.op}{node.args} {node.kwargs or ''}")
            wanted += lines[-1]
    return "\n".join(reversed(lines))


if __name__ == "__main__":
    tally, failures = Tally(Counter(), Counter()), 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed, tally)
        except AssertionError as error:
            failures += 1
            print(error, str(error.__cause__)[:300], sep="\n", end="\n\n")
    print(", ".join(f"{op} {tally.compared[op]}/{tally.refused[op]}" for op in sorted(tally.compared | tally.refused)))
    sys.exit(f"{failures} seed(s) failed." if failures else 0)
