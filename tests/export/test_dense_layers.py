"""Dense layers that share a weight with a TorchRec table, or are quantized already."""

import pytest
import torch
from torch.ao import quantization
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

import coldrow
from tests.export.models import Scorer, assert_serves, bags, manifest_of, two_tables
from tests.support.reference import kjt, quantized

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range)")


class Tied(torch.nn.Module):
    """Scores all items with the item table's weight. Only training would use `unused`."""

    def __init__(self, tables):
        super().__init__()
        self.tables, self.scores, self.unused = tables, torch.nn.Linear(8, 30, False), torch.nn.Linear(8, 50, False)
        self.scores.weight = torch.nn.Parameter(tables.embedding_bags["item"].weight.detach()[1:])
        self.unused.weight = tables.embedding_bags["user"].weight

    def forward(self, features):
        pooled = self.tables(features)
        return self.scores(pooled["user"] + pooled["item"])


def copied_tables(path):
    return [table.name for table in manifest_of(path).tables if table.has_dense_copy]


def test_a_table_whose_weight_a_layer_uses_is_marked_and_still_takes_deltas(tmp_path, caplog):
    model = Tied(fuse_embedding_optimizer(two_tables(), torch.optim.SGD, {"lr": 0.1}, torch.device("cpu")))
    coldrow.export(model, tmp_path / "model", kjt(bags()), dtype="fp32")
    assert copied_tables(tmp_path / "model") == ["item"]
    assert "shares its weight with table 'item'" in caplog.text

    model.scores.weight.data[0] += 1
    coldrow.export(model, tmp_path / "model", kjt(bags()), dtype="fp32", base=1, changed={"item": [1]})
    assert_serves(tmp_path / "model", model)


def test_a_tie_is_found_with_a_checkpoint_too(tmp_path):
    trained = Tied(two_tables())
    torch.save(trained.state_dict(), tmp_path / "saved")
    model = Tied(two_tables().to("meta"))
    coldrow.export(model, tmp_path / "model", kjt(bags()), dtype="fp32", checkpoint=tmp_path / "saved")
    assert copied_tables(tmp_path / "model") == ["item"]
    assert_serves(tmp_path / "model", trained)


def test_a_linear_layer_with_float16_weights(tmp_path):
    model = quantization.quantize_dynamic(quantized(Scorer()), {torch.nn.Linear}, torch.float16)
    coldrow.export(model, tmp_path, kjt(bags()))
    assert_serves(tmp_path, model)


def prepared_for_training(model):
    model.top.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


@pytest.mark.parametrize(
    "quantize", [lambda model: quantization.quantize_dynamic(model, {torch.nn.Linear}), prepared_for_training]
)
def test_other_quantized_layers_are_refused_with_the_way_out(tmp_path, quantize):
    with pytest.raises(coldrow.ExportError, match=r"'top' of the dense part is quantized.*from before prepare"):
        coldrow.export(quantize(Scorer()), tmp_path, kjt(bags()))
