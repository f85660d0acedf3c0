"""The HTTP port's bodies, plain and KServe's: from their bytes, through the handlers, to a reply."""

import copy
import json
import time
from types import SimpleNamespace

import numpy as np

from coldrow.devices.batch import LATEST
from coldrow.rpc.admission import Admission, Share
from coldrow.rpc.calls import Call
from coldrow.runtime.pipeline import run_alone
from coldrow.runtime.request_memory import RequestMemory
from coldrow.wire.kserve import DATATYPES
from coldrow.wire.kserve_rest import JSON_LENGTH_HEADER

from . import mutate
from .requests import Requests, assert_well_formed, kserve_arrays, valid_inputs

_PIECES = (b"[" * 2000, b"]", b"{", b",", b'"', b"1e999", b"-", b"9" * 30, b"null", b"\xff", b'"\\ud800"', b".5")
_SHARE = Share(8, "requests are under way")


class Http(Requests):
    def __init__(self, scratch):
        # Only here: tritonclient, which other tests import, defines the same messages.
        from coldrow.rpc.http import handlers
        from coldrow.rpc.services import admin, inference, kserve, triton

        super().__init__(scratch)
        offered = (
            inference.METHODS
            | admin.Admin(self.repository, str, None, {}).methods()
            | kserve.methods(self.repository, bool)
        )
        self.methods = handlers.methods(offered | triton.Triton(self.repository, None, offered, list).methods())
        self.admission = Admission(RequestMemory(1 << 30, 1 << 28))
        self.words += ["user.values", "item.weights", "BYTES", "18446744073709551615", "-7", *DATATYPES.values()]

    def seed(self, pick, model, large):
        dense, sparse, shared = valid_inputs(pick, model, large)
        if large or pick.random() < 0.5:
            return "ModelInfer", model.name, *_kserve(pick, dense, sparse, shared, large)
        document = {"sparse": {name: _feature(pick, *parts) for name, parts in sparse.items()}, "shared": shared}
        document |= {"version": 0, "split_key": "key"}
        if model.manifest.dense and pick.random() < 0.7:
            return "Predict", model.name, document | {"dense": {name: a.tolist() for name, a in dense.items()}}, b""
        return "Lookup", model.name, document, b""

    def corpus_seed(self, pick, model, dense, sparse, candidates):
        ranking = {"top_k": 2, "by": model.manifest.dense.outputs[0].name, "unknown": "skip"}
        if pick.random() < 0.4:
            dense |= {} if candidates is None else {"candidates": candidates}
            document, tail = _kserve(pick, dense, sparse, [], False)
            document["parameters"] |= {} if candidates is None else ranking
            return "ModelInfer", model.name, document, tail
        document = {"dense": {name: array.tolist() for name, array in dense.items()}}
        document["sparse"] = {name: _feature(pick, *parts) for name, parts in sparse.items()}
        if candidates is None:
            return "Predict", model.name, document, b""
        candidates = [*candidates.tolist(), *pick.choice([[], ["2"], [2**64 - 1]])]
        return "Rank", model.name, document | ranking | {"candidates": candidates}, b""

    def __call__(self, pick):
        method, model, document, tail = self.pick_seed(pick)
        document = copy.deepcopy(document)
        for _ in mutate.times(pick) if pick.random() < 0.9 else ():
            mutate.document(pick, document, self.words)
        head = json.dumps(document).encode()
        head = mutate.raw(pick, head, _PIECES) if pick.random() < 0.1 else head
        body = head + (mutate.raw(pick, tail) if tail and pick.random() < 0.2 else tail)
        length = mutate.integer(pick, len(head)) if pick.random() < 0.05 else len(head)
        request = SimpleNamespace(headers={JSON_LENGTH_HEADER: str(length)} if tail else {})
        context = SimpleNamespace(request=request, model=model, version="", headers={})
        calls = SimpleNamespace(repository=self.repository, admission=self.admission)
        call = _Call(None, context, None, calls, time.monotonic(), self.admission.enter(_SHARE, context))
        try:
            self.methods[method].handle(body, call)
        finally:
            self.admission.leave(call.ticket)


class _Call(Call):
    def answer(self, kind, inputs, encode, sequence=LATEST):
        request = self.held.pipeline.answer(kind, inputs, lambda request: request, None, sequence)
        assert_well_formed(inputs, request.samples)
        reply = encode(run_alone(request))
        assert "outputs" in json.loads(reply[: int(self.context.headers.get(JSON_LENGTH_HEADER, len(reply)))])


def _feature(pick, values, lengths, *weights):
    def nested(flat):
        return [bag.tolist() for bag in np.split(flat, np.cumsum(lengths)[:-1])][: len(lengths)]

    if pick.random() < 0.3:
        return dict(
            zip(("values", "lengths", "weights"), (a.tolist() for a in (values, lengths, *weights)), strict=False)
        )
    return {"ids": nested(values), "weights": nested(weights[0])} if weights else nested(values)


def _kserve(pick, dense, sparse, shared, is_raw):
    inputs, tail = [], b""
    for name, array in kserve_arrays(dense, sparse).items():
        inputs.append({"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape)})
        if is_raw or pick.random() < 0.5:
            inputs[-1]["parameters"], tail = {"binary_data_size": array.nbytes}, tail + array.tobytes()
        else:
            inputs[-1]["data"] = pick.choice([array, array.ravel()]).tolist()
    parameters = {"shared": ",".join(shared), "binary_data_output": pick.random() < 0.5, "timeout": 0, "sequence_id": 0}
    outputs = [{"name": "default", "parameters": {"binary_data": False}}] * (pick.random() < 0.2)
    return {"id": "r", "parameters": parameters, "inputs": inputs, "outputs": outputs}, tail
