"""The examples that no test runs as they are written, by how they start, and why. All others must run."""

_INSTALLS = "It installs packages. `make install-test` does that."
_DRAWING = "It is a drawing or a list, and not a program or its output."
_CLUSTER = "It needs Kubernetes. `make deploy-test` installs the chart."
_HOSTS = "It needs several hosts. tests/hosts runs such servers on one."
_GPU = "It needs a GPU."
_MOVIELENS = "It needs MovieLens. tests/examples runs the program on made-up ratings."
_NODE = "It needs npm's packages. test_the_node_programs runs it where they are installed."

ON_ANY_PAGE = {
    "make ": "It builds, tests or measures the project itself.",
    "pip install ": _INSTALLS,
    "python -m ": "It tests or measures the project itself.",
}
BY_PAGE = {
    "CONTRIBUTING.md": {".venv/bin/pytest": "It runs tests."},
    "docs/deploy.md": {
        "docker ": "It needs Docker. `make image-test` builds and runs the image.",
        "MODELS=": "It needs Docker.",
        "kubectl ": _CLUSTER,
        "helm ": _CLUSTER,
        'client = coldrow.Client("dns:///': "It needs a cluster's DNS. See tests/clients/test_spreading.py.",
        "NAME.NAMESPACE": _DRAWING,
        "coldrow sync s3://": "It needs S3.",
    },
    "docs/design.md": {"item = self.item": "It is a part of a model, which shows where its stages end."},
    "docs/gpu.md": {"coldrow serve": _GPU},
    "docs/hosts.md": {"SHARDS=": _HOSTS, "ACCESS=": _HOSTS, "coldrow serve": _HOSTS},
    "docs/opentelemetry.md": {"coldrow.v1.Inference/Predict": _DRAWING},
    "docs/protocols.md": {
        "const grpc": _NODE,
        "cd examples/node": _NODE,
        "grpcurl ": "It needs grpcurl. test_protocols sends its request.",
        "perf_analyzer ": "It needs perf_analyzer, which `make outside-test` installs and runs.",
    },
    "docs/rollouts.md": {"sum by": "It needs Prometheus. test_rollouts looks its series up."},
    "docs/shared-log.md": {
        "kafka-topics.sh": "It needs Kafka's tools. The mock cluster makes topics by itself.",
        "security.protocol=": "The mock cluster has neither TLS nor SASL.",
    },
    "examples/README.md": {
        ".venv/bin/python examples/movielens.py": _MOVIELENS,
        "80,367 ratings": _MOVIELENS,
        ".venv/bin/python examples/hstu.py": _MOVIELENS,
        "99,057 ratings": _MOVIELENS,
        ".venv/bin/python examples/online_training.py": "tests/clients/test_streamer.py runs it with fewer steps.",
    },
}
# These pages show no output, so a block without a language, or in JSON, is a drawing or a part of a stored file.
_WITHOUT_OUTPUT = ("docs/design.md", "docs/format.md")


def reason_not_to_run(page, example):
    if page in _WITHOUT_OUTPUT and example.language in ("", "json"):
        return _DRAWING
    reasons = ON_ANY_PAGE | BY_PAGE.get(page, {})
    return next((reason for start, reason in reasons.items() if example.text.startswith(start)), None)
