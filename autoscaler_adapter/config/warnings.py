"""Settings that are valid, and still likely to surprise."""

from collections.abc import Iterator

from autoscaler_adapter.config.loader import Config
from autoscaler_adapter.config.problems import KeyPath, Problem
from autoscaler_adapter.util.text import some

_Warning = tuple[KeyPath, str]


def config_warnings(config: Config) -> list[Problem]:
    found = [*_of_serving(config), *_of_pools(config)]
    problems = [Problem(config.document.locate(keys)[0].line, keys, text) for keys, text in found]
    return sorted(problems, key=lambda problem: problem.line)


def _of_serving(config: Config) -> Iterator[_Warning]:
    if not config.grpc.tls and not config.grpc.on_loopback:
        cause = "anyone who reaches this address can delete machines"
        yield ("grpc", "insecure"), f"{cause}; set tls, or close the port to all but the autoscaler"
    if config.kubernetes and config.kubernetes.kubeconfig:
        try:
            config.kubernetes.kubeconfig.stat()
        except OSError as error:
            yield ("kubernetes", "kubeconfig"), f"{error.strerror}; `serve` needs this file"


def _of_pools(config: Config) -> Iterator[_Warning]:
    priced = [spec.name for spec in config.specs.values() if spec.price_per_hour is not None]
    for index, spec in enumerate(config.specs.values()):
        pool = ("pools", index)
        node = config.pools[spec.name].node
        if spec.min == 0 < spec.max and not node.ephemeral_storage:
            cause = "while the pool is empty, no pod that asks for ephemeral storage can grow it"
            yield (*pool, "node"), f"{cause}; set ephemeralStorage"
        if not node.gpu and config.gpu_label in node.labels:
            cause = "the autoscaler holds a Node with the GPU label and no GPU to be unready"
            yield (*pool, "node", "labels", config.gpu_label), f"{cause}; set gpu, or remove it"
        if spec.options:
            cause = (
                "with any options, autoscalers from 1.35 on take this pool's booting nodes for "
                "unready and may add too many, and those before 1.29 go without them"
            )
            yield (*pool, "options"), f"{cause}; prefer the autoscaler's own flags"
        if priced and spec.price_per_hour is None:
            cause = f"has no price, so --expander=price cannot compare it with {some(priced)}"
            yield pool, f"{cause}; set pricePerHour on every pool"
