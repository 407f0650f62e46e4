"""How a pool's new machines join the cluster."""

from dataclasses import dataclass, field
from enum import StrEnum


class JoinMethod(StrEnum):
    KUBEADM = "kubeadm"
    K3S = "k3s"
    RKE2 = "rke2"
    SCRIPT = "script"

    @property
    def is_agent(self) -> bool:
        """RKE2's agent is built from k3s's, and takes the same token and config file."""
        return self in (JoinMethod.K3S, JoinMethod.RKE2)

    @property
    def token_usages(self) -> tuple[str, ...]:
        """kubeadm trusts the cluster's public details only if they are signed with its token."""
        return ("authentication",) if self.is_agent else ("authentication", "signing")

    @property
    def token_groups(self) -> tuple[str, ...]:
        """Besides `system:bootstrappers`, which every token has, and which admits an agent."""
        return () if self.is_agent else ("system:bootstrappers:kubeadm:default-node-token",)


@dataclass(frozen=True, slots=True)
class JoinSpec:
    method: JoinMethod
    server: str  # https://HOST or https://HOST:PORT
    token_ttl: float = 30 * 60.0
    ca_file: str = ""  # without it, machines pin the CA that the adapter trusts
    # Commands may hold the user's own secrets.
    before: tuple[str, ...] = field(default=(), repr=False)
    after: tuple[str, ...] = field(default=(), repr=False)
    args: tuple[str, ...] = field(default=(), repr=False)
    script: str = field(default="", repr=False)
