"""Each target, with its number of inputs in the long form and under pytest."""

from . import bundles, catalogs, http, requests, shared_log, traces

TARGETS = {
    "coldrow.v1": (requests.Coldrow, 50_000, 800),
    "kserve": (requests.KServe, 20_000, 400),
    "http": (http.Http, 40_000, 600),
    "predictor": (requests.Predictor, 10_000, 400),
    "pool": (requests.Pool, 10_000, 300),
    "updates": (requests.Updates, 30_000, 800),
    "items": (catalogs.Items, 20_000, 300),
    "shared-log": (shared_log.Messages, 30_000, 400),
    "manifests": (bundles.Manifests, 1_000, 80),
    "manifests-2": (bundles.Manifests2, 1_000, 30),
    "graphs": (bundles.Graphs, 400, 40),
    "graphs-2": (bundles.Graphs2, 1_000, 30),
    "files": (bundles.Files, 600, 50),
    "runs": (bundles.Runs, 2_000, 60),
    "catalogs": (bundles.Catalogs, 300, 20),
    "records": (catalogs.Records, 60_000, 800),
    "catalog-sources": (catalogs.Sources, 6_000, 200),
    "traces": (traces.Traces, 15_000, 600),
}
