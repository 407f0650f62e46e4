"""Where a pool's `node` key contradicts its driver's description."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from autoscaler_adapter.core.model.spec import (
    ARCH_LABEL,
    GPU,
    PODS,
    STORAGE,
    NodeSpec,
    PoolSpec,
)
from autoscaler_adapter.core.model.template_status import Learned
from autoscaler_adapter.util.quantity import parse_quantity

# A config may well give what a Node really has, which is a little less than is advertised.
PLAUSIBLE_SHARE = Fraction(3, 4)


@dataclass(frozen=True, slots=True)
class Contradiction:
    about: str
    typed: str
    described: str
    serious: bool  # the autoscaler would buy machines that its pods do not fit on
    hint = "correct the pool's `node` key, or leave the value out to use the description's"

    def __str__(self) -> str:
        return f"{self.about} is {self.typed} in the config and {self.described} at the backend"


def contradictions(
    spec: PoolSpec, described: NodeSpec, learned: Learned | None = None
) -> list[Contradiction]:
    """A value that real Nodes confirm is not reported. Time-slicing, for one, multiplies GPUs."""
    seen = learned or Learned()
    return [*_of_resources(spec.node, described, seen), *_of_labels(spec.node, described, seen)]


def _of_resources(typed: NodeSpec, described: NodeSpec, seen: Learned) -> Iterator[Contradiction]:
    for name, amount in typed.capacity.items():
        advertised, ours = described.capacity.get(name), parse_quantity(amount)
        # How many pods fit depends on the network plugin, which no backend knows.
        if name == PODS or parse_quantity(seen.capacity.get(name, "0")) == ours:
            continue
        if advertised is None:
            if name == GPU and described.sized:
                yield Contradiction(name, amount, "absent", serious=False)
        elif ours > (theirs := parse_quantity(advertised)):
            # The kubelet's folder may be on another disk than the one that is described.
            yield Contradiction(name, amount, advertised, serious=name != STORAGE)
        elif ours < theirs * PLAUSIBLE_SHARE:
            yield Contradiction(name, amount, advertised, serious=False)
    for name, amount in typed.reserved.items():
        advertised = None if name in typed.capacity else described.capacity.get(name)
        if advertised and parse_quantity(amount) >= parse_quantity(advertised):
            yield Contradiction(f"reserved {name}", amount, f"{advertised} in all", serious=True)


def _of_labels(typed: NodeSpec, described: NodeSpec, seen: Learned) -> Iterator[Contradiction]:
    arch = described.arch
    if typed.arch and arch and typed.arch not in (arch, seen.labels.get(ARCH_LABEL)):
        yield Contradiction("arch", typed.arch, arch, serious=True)
    for key, value in typed.labels.items():
        theirs = described.labels.get(key, value)
        if key != ARCH_LABEL and value not in (theirs, seen.labels.get(key)):
            yield Contradiction(f"the label {key}", repr(value), repr(theirs), serious=False)
