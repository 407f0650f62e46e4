"""The keys of a Hetzner pool's `driver` section."""

import re
from ipaddress import IPv4Network
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from autoscaler_adapter.drivers import Settings, Url

MAX_USER_DATA_BYTES = 32 * 1024
CLUSTER_LABEL = "autoscaler-adapter/cluster"
POOL_LABEL = "autoscaler-adapter/pool"

_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"([A-Za-z0-9]([\w.-]{{0,251}}[A-Za-z0-9])?/)?{_LABEL_VALUE}"
_LABEL_RULE = "use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"

_NameOrId = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class HetznerSettings(Settings):
    token: str = Field(repr=False)
    """The project's API token, with Read & Write permission."""
    server_type: _NameOrId
    """A name, such as cpx32, or an id."""
    image: _NameOrId
    """A name, an id, or a label selector such as os=node, which picks the newest snapshot."""
    location: _NameOrId
    """A name, such as fsn1, or an id."""
    user_data: str = Field(default="", repr=False)
    """Cloud-init data. It is applied before the pool's `join`."""
    ssh_keys: list[str] = Field(default_factory=list)
    """Names or ids."""
    networks: list[_NameOrId] = Field(default_factory=list)
    """Names or ids of private networks."""
    subnet: str | None = None
    """The range of the subnet to take an address from, in one of `networks`."""
    firewalls: list[_NameOrId] = Field(default_factory=list)
    """Names or ids."""
    placement_group: _NameOrId | None = None
    """A name or id. A placement group holds ten servers at most."""
    public_ipv4: bool = Field(default=True, alias="publicIPv4")
    public_ipv6: bool = Field(default=True, alias="publicIPv6")
    server_labels: dict[str, str] = Field(default_factory=dict)
    """More labels for the server at Hetzner. They do not reach its Node."""
    endpoint: Url = "https://api.hetzner.cloud/v1"

    launch_keys = (
        *("serverType", "image", "location", "userData", "sshKeys", "networks", "subnet"),
        *("firewalls", "placementGroup", "publicIPv4", "publicIPv6", "serverLabels"),
    )

    @field_validator("token")
    @classmethod
    def _fits_in_a_header(cls, token: str) -> str:
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ValueError("not an API token; make one under Security in the Hetzner Console")
        return token

    @field_validator("server_type", "location")
    @classmethod
    def _as_the_api_spells_it(cls, name: str) -> str:
        return name.lower()  # the Console and the price list say CPX32

    @field_validator("user_data")
    @classmethod
    def _fits_in_a_server(cls, user_data: str) -> str:
        if len(user_data.encode()) > MAX_USER_DATA_BYTES:
            raise ValueError("Hetzner takes at most 32 KiB; move the rest into the image")
        return user_data

    @field_validator("subnet")
    @classmethod
    def _is_a_range(cls, subnet: str | None) -> str | None:
        try:
            return None if subnet is None else str(IPv4Network(subnet))
        except ValueError:
            raise ValueError(f"{subnet!r} is not an IP range; write one like 10.0.1.0/24") from None

    @field_validator("server_labels")
    @classmethod
    def _are_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, value in labels.items():
            if key in (CLUSTER_LABEL, POOL_LABEL) or key.startswith("hetzner.cloud/"):
                raise ValueError(f"the label {key!r} is reserved; choose another key")
            if not re.fullmatch(_LABEL_KEY, key, re.ASCII):
                raise ValueError(f"Hetzner does not allow the key {key!r}; {_LABEL_RULE}")
            if value and not re.fullmatch(_LABEL_VALUE, value, re.ASCII):
                raise ValueError(f"Hetzner does not allow the value {value!r}; {_LABEL_RULE}")
        return labels

    @model_validator(mode="after")
    def _has_a_network(self) -> Self:
        if self.subnet and not self.networks:
            raise ValueError("a subnet needs its network; add that to networks")
        if not (self.public_ipv4 or self.public_ipv6 or self.networks):
            raise ValueError("a server without public addresses cannot start; add networks")
        return self
