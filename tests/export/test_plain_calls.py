"""A plain PyTorch model is served as it is called: with its own arguments, and with sizes other than the example's."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import coldrow
from tests.export.plain_models import DIM, ROWS, Model, assert_answers, assert_exports, export, ids, padded, table


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclasses.dataclass
class Batch:
    fields: dict
    size: int
    titles: list
    label: torch.Tensor


def batch(samples, phase="test"):
    fields = {"user": ids(samples), "history": ids(samples, 3).numpy(), "phase": phase}
    return Batch(fields, samples, [f"title {n}" for n in range(samples)], torch.rand(samples))


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item, self.unused = table(), table(), table()

    def predict(self, batch, candidates, scale=1.0, *, temperature):
        history = self.item(torch.from_numpy(batch.fields["history"])).mean(1)
        user = self.user(batch.fields["user"]) + history * (batch.fields["phase"] == "test")
        return user @ self.item(torch.tensor(candidates)).T * scale / temperature


def test_a_method_with_arguments_of_every_kind(tmp_path):
    model, warm = Retriever(), torch.tensor(2.0)
    example = {"batch": batch(4), "candidates": [1, 2, 3, 4, 5], "scale": 0.5, "temperature": warm}
    manifest = export(model, tmp_path, example, method="predict")
    assert [spec.name for spec in manifest.tables] == ["user", "item"]
    with coldrow.load(tmp_path) as served:
        assert_answers(served, model.predict, batch(7), [9, 8], 0.5, temperature=torch.tensor(0.1))
        assert_answers(served, model.predict, temperature=warm, scale=0.5, candidates=[3], batch=batch(1))
        with pytest.raises(coldrow.InvalidArgumentError, match=r"scale=0\.5"):
            served(batch(2), [1], temperature=warm)
        with pytest.raises(coldrow.InvalidArgumentError, match=r"batch\.fields\.phase='test'"):
            served(batch(2, "train"), [1], 0.5, temperature=warm)


def test_one_user_and_many_candidates(tmp_path):
    def head(model, user, history, candidates):
        return model.item(candidates) @ (model.item(user) + model.item(history).mean(0))

    manifest = assert_exports(Model(head, item=table()), tmp_path, lambda n, length: (ids(), ids(length), ids(n)))
    assert [spec.shape for spec in manifest.dense.inputs] == [[], [-2], [-1]]


def test_an_example_of_one_bag(tmp_path):
    model = Model(lambda model, *bags: model.bag(*bags), bag=nn.EmbeddingBag(9, DIM, mode="sum"))
    export(model, tmp_path, (ids(5, below=9), torch.tensor([0]), torch.rand(5)))
    with coldrow.load(tmp_path) as served:
        assert_answers(served, model, ids(4, below=9), torch.tensor([0, 0, 3]), torch.rand(4))


def test_lists_of_offsets_and_ids_with_an_empty_last_bag(tmp_path):
    def head(model, dense, offsets, given):
        return torch.cat([dense, *map(model.bag, given, offsets)], 1)

    model = Model(head, bag=nn.EmbeddingBag(ROWS, DIM))
    offsets = [torch.tensor([0, 2, 5, 10]), torch.tensor([0, 1, 4, 5]), torch.tensor([0, 1, 4, 9])]
    export(model, tmp_path, (torch.rand(4, 2), offsets, [ids(10), ids(6), ids(11)]))
    with coldrow.load(tmp_path) as served:
        assert_answers(served, model, torch.rand(1, 2), [torch.tensor([0])] * 3, [ids(1), ids(3), ids(0)])


def test_falling_offsets_of_a_max_bag_are_refused(tmp_path):
    model = Model(lambda model, given, offsets: model.bag(given, offsets), bag=nn.EmbeddingBag(ROWS, DIM, mode="max"))
    export(model, tmp_path, (ids(7), torch.tensor([0, 2, 3])))
    with coldrow.load(tmp_path) as served:
        assert_answers(served, model, ids(4), torch.tensor([0, 0, 3]))
        with pytest.raises(coldrow.InvalidArgumentError, match="offsets of bags must rise"):
            served(ids(4), torch.tensor([0, 1_000_000, 3]))


def test_inputs_that_only_gather_relates_share_the_batch_axis(tmp_path):
    def head(model, history, lengths):
        return model.item(history).gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, DIM))

    manifest = assert_exports(Model(head, item=table()), tmp_path, padded, merge=True)
    assert [spec.shape for spec in manifest.dense.inputs] == [[-1, -2], [-1]]
    assert manifest.dense.merge is True


def test_a_length_on_the_other_side_of_a_branch_is_refused(tmp_path):
    model = Model(lambda model, given: model.item(given).sum(1) * (2 if given.shape[1] > 7 else 1), item=table())
    assert_exports(model, tmp_path, lambda *shape: (ids(*shape),), sizes=[(3, 7), (3, 1)])
    with coldrow.load(tmp_path) as served, pytest.raises(coldrow.InvalidArgumentError, match=r"shape\[1\] <= 7"):
        served(ids(3, 8))


def test_an_encoder_with_a_causal_mask_and_with_padding_that_shows(tmp_path):
    def head(model, history, _):
        rows, causal = model.item(history), nn.Transformer.generate_square_subsequent_mask(history.shape[1])
        return model.encoder(rows, causal)[:, -1], model.encoder(rows, src_key_padding_mask=history == 0).mean(1)

    layer = nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True)
    model = Model(head, item=table(), encoder=nn.TransformerEncoder(layer, 1, nn.LayerNorm(DIM)))
    assert_exports(model, tmp_path, padded)
    with coldrow.load(tmp_path) as served:  # With padding in front, PyTorch computes the padded places.
        assert_answers(served, model, torch.tensor([[0, 5, 6], [7, 8, 0]]), torch.tensor([2, 2]))


def test_padding_that_shows_through_a_tied_output_layer(tmp_path):
    def head(model, history, _):
        return model.encoder(model.item(history), src_key_padding_mask=history == 0)[:, -1] @ model.item.weight.T

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True), 1)
    assert_exports(Model(head, item=table(), encoder=encoder), tmp_path, padded)


def test_branches_on_a_size_that_agree_only_on_the_example(tmp_path):
    def masks_unless_short(axis, size):
        def head(model, given):
            rows = model.item(given)
            return (rows * (given > 0).unsqueeze(2) if given.shape[axis] > size else rows).sum(1)

        return Model(head, item=table())

    unpadded = ids(4, 5, below=ROWS - 1) + 1
    with pytest.raises(coldrow.ExportError, match=r"single sample with other values.*branches on a size"):
        export(masks_unless_short(0, 1), tmp_path, unpadded)
    export(masks_unless_short(1, 3), tmp_path, unpadded)
    with coldrow.load(tmp_path) as served, pytest.raises(coldrow.InvalidArgumentError, match=r"shape\[1\] >= 4"):
        served(torch.tensor([[5, 0, 0]]))


def test_the_check_tries_other_ids_than_the_examples(tmp_path):
    """The model answers as its trace does until it meets padding, which the example lacks."""

    def head(model, given):
        rows = model.item(given).sum(1)
        return rows if torch.compiler.is_exporting() else rows + (given == 0).any(1, keepdim=True)

    with pytest.raises(coldrow.ExportError, match="differs from the model's"):
        export(Model(head, item=table()), tmp_path, torch.full((2, 4), 30))


def test_numbers_among_the_outputs(tmp_path):
    model = Model(lambda model, given: {"rows": model.item(given), "loss": 0.5, "count": len(given)}, item=table())
    export(model, tmp_path, ids(3))
    with coldrow.load(tmp_path) as served:
        answer = served(ids(7))
    assert (answer["loss"], answer["count"]) == (0.5, 7)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ([[1, 2], [3]], "is no array of numbers"),
        (np.array(["a", "b"]), "is no array of numbers"),
        (torch.eye(2).to_sparse(), "is a nested or sparse tensor"),
    ],
)
def test_an_example_that_requests_cannot_send(tmp_path, example, message):
    with pytest.raises(coldrow.ExportError, match=message):
        export(table(), tmp_path, (example,))
