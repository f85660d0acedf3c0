"""A model that cannot be traced is refused with its line and a change, and the changed model gives its answers."""

import inspect
import re

import numpy as np
import pytest
import torch

import coldrow
from tests.export.sequences import Sequential, assert_serves, export


@torch.library.custom_op("user::doubled", mutates_args=())
def doubled(rows: torch.Tensor) -> torch.Tensor:
    return rows * 2


@torch.library.custom_op("user::doubled_with_shape", mutates_args=())
def doubled_with_shape(rows: torch.Tensor) -> torch.Tensor:
    return rows * 2


doubled_with_shape.register_fake(lambda rows: torch.empty_like(rows))


# The first line of each of these is the one at fault.
def branch(model, rows, lengths):
    return rows.sum(1) if lengths.max() > 3 else rows.mean(1)


def steps(model, rows, lengths):
    return sum(rows[:, step] for step in range(int(lengths.max())))


def numpy(model, rows, lengths):
    return rows.sum(1) * torch.from_numpy(np.log1p(lengths.numpy()))[:, None]


def packed(model, rows, lengths):
    return model.layer(torch.nn.utils.rnn.pack_padded_sequence(rows, lengths, True, False))[1][0]


def loop(model, rows, lengths):
    return torch.stack([rows[sample, : lengths[sample]].mean(0) for sample in range(len(rows))])


def large_batch(model, rows, lengths):
    return rows.sum(1) if len(rows) > 5 else rows.mean(1)


def lone_sample(model, rows, lengths):
    return rows.sum(1) if len(rows) > 1 else rows.mean(1)


def unknown_size(model, rows, lengths):
    return rows[:, : int(lengths.max())].logsumexp(1)


def custom(model, rows, lengths):
    return doubled(rows).sum(1)


def custom_with_shape(model, rows, lengths):
    return doubled_with_shape(rows).sum(1)


def either(model, rows, lengths):
    assert lengths.max() < 3 or lengths.min() > 0
    return rows.sum(1)


def either_at_once(model, rows, lengths):
    assert (lengths.max() < 3) | (lengths.min() > 0)
    return rows.sum(1)


def known_size(model, rows, lengths):
    rows = rows[:, : int(lengths.max())]
    assert rows.shape[1] > 0
    return rows.logsumexp(1)


def plain_when_exporting(model, rows, lengths):
    return (rows * 2 if torch.compiler.is_exporting() else doubled(rows)).sum(1)


def by_size(least):
    return lambda model, rows, lengths: torch.where(torch.tensor(len(rows) > least), rows.sum(1), rows.mean(1))


CHANGES = {
    branch: ("torch.where(condition", lambda _, rows, n: torch.where(n.max() > 3, rows.sum(1), rows.mean(1))),
    either: ("with & and |", either_at_once),
    steps: ("up to a constant", lambda _, rows, n: sum(rows[:, step] * (step < n.max()) for step in range(5))),
    numpy: ("torch.log1p", lambda _, rows, n: rows.sum(1) * torch.log1p(n)[:, None]),
    packed: (
        "outputs[torch.arange(len(outputs)), lengths - 1]",
        lambda model, rows, lengths: (outputs := model.layer(rows)[0])[torch.arange(len(outputs)), lengths - 1],
    ),
    loop: ("whole batch at once", lambda _, rows, n: rows.sum(1) / n[:, None]),
    large_batch: ("torch.where(torch.tensor(condition)", by_size(5)),
    lone_sample: ("torch.where(torch.tensor(condition)", by_size(1)),
    unknown_size: ("assert x.shape[1] > 0", known_size),
    custom: ("if torch.compiler.is_exporting()", plain_when_exporting),
    custom_with_shape: ("if torch.compiler.is_exporting()", None),  # The change is the one above.
}


@pytest.mark.parametrize("head", CHANGES)
def test_the_refusal_names_the_line_and_a_change_that_works(tmp_path, head):
    advice, changed = CHANGES[head]
    layer = torch.nn.GRU(4, 4, batch_first=True) if head is packed else None
    with pytest.raises(coldrow.ExportError) as refusal:
        export(Sequential(head, layer), tmp_path)
    line = inspect.getsourcelines(head)[1] + 1
    assert re.search(rf"(?s)test_untraceable.py:{line}\b.*{re.escape(advice)}.*coldrow.offload", str(refusal.value))
    assert not list(tmp_path.iterdir())
    if changed:
        assert_serves(Sequential(changed, layer), tmp_path, reference=Sequential(head, layer))
