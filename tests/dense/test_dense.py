"""However the dense part is rewritten for the CPU, it gives TorchRec's answers."""

import numpy as np
import pytest
import torch
from torchrec.models.dlrm import DLRM, DLRM_DCN

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.dense import dense_part as dense
from coldrow.dense import linear
from tests.support import reference

LIMITS = {"a": 50, "b": 60, "c": 70}


class Residual(torch.nn.Module):
    """Layers whose results are read before and after a ReLU, on rows of three axes, and with an unusual bias."""

    def __init__(self, tables):
        super().__init__()
        self.tables, self.first, self.second = tables, torch.nn.Linear(8, 70), torch.nn.Linear(70, 66, bias=False)

    def forward(self, values, sparse):
        hidden = self.first(self.tables(sparse).values().unflatten(1, (3, 8)) + values.sum(1)[:, None, None])
        last = self.second(hidden.relu() + hidden)
        strided_bias = torch.nn.functional.linear(hidden, self.second.weight, self.second.weight[:, 0])
        return torch.cat([last, last.relu(), strided_bias], 1)


MODELS = {
    "dlrm": lambda tables: DLRM(tables, 4, [600, 8], [400, 20, 1]),
    "dcn": lambda tables: DLRM_DCN(tables, 4, [600, 8], [130, 1], 2, 140),
    "residual": Residual,
}


def batch(samples):
    random = np.random.default_rng(samples)
    return torch.tensor(random.normal(size=(samples, 4))).float(), reference.random_bags(random, LIMITS, samples)


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    model = MODELS[request.param](reference.bag_collection(*(reference.table(*item, 8) for item in LIMITS.items())))
    values, sparse = batch(3)
    path = coldrow.export(model, tmp_path_factory.mktemp("dense") / "model", (values, reference.kjt(sparse)))
    return path, reference.quantized(model)


@pytest.mark.parametrize("is_scripted", [True, False])
@pytest.mark.parametrize("shift", range(3))
def test_every_weight_format_gives_torchrecs_answers(exported, monkeypatch, shift, is_scripted):
    path, expected = exported
    formats = tuple((4 * linear.formats_here())[shift:][: len(linear.BATCH_SIZES)])
    monkeypatch.setattr(linear, "fastest_formats", lambda *_: formats)
    if not is_scripted:
        monkeypatch.setitem(dense.BACK_ENDS, "cpu", [])
    with coldrow.load(path) as model:
        for samples in (1, 3, 4, 17, 64, 65):
            values, sparse = batch(samples)
            values[1:2, 0] = float("nan")
            answer = model.predict(values, sparse)["default"]
            reference.assert_close(answer, reference.run(expected, values, reference.kjt(sparse)))


def test_these_models_run_in_one_call(exported):
    assert not dense.DensePart.load(ModelFolder.at(exported[0]).open(), torch.device("cpu")).slow_path
