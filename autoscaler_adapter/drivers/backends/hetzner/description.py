"""The Node that a server type makes in a location."""

from autoscaler_adapter.drivers import Description, DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.hetzner.project import Json

_ARCHITECTURES = {"x86": "amd64", "arm": "arm64"}


def described(server_type: Json, location: str) -> Description:
    """`location` is a name or an id."""
    offered = {str(each["id"]): each["name"] for each in server_type["locations"]}
    location = offered.get(location, location)
    if location not in offered.values():
        raise DriverError(
            ErrorKind.INVALID,
            f"Hetzner does not offer {server_type['name']} in the location {location!r}",
            f"it does in {', '.join(sorted(offered.values())) or 'none'}",
        )
    node = {
        "cpu": str(server_type["cores"]),
        # Hetzner says GB of both, but memory comes in powers of two and a disk does not.
        "memory": f"{int(server_type['memory'] * 1024)}Mi",
        "ephemeralStorage": f"{int(server_type['disk'])}G",
        "arch": _ARCHITECTURES[server_type["architecture"]],
        "labels": {
            "node.kubernetes.io/instance-type": server_type["name"],
            "topology.kubernetes.io/region": location,
            "csi.hetzner.cloud/location": location,
            "instance.hetzner.cloud/provided-by": "cloud",
        },
    }
    prices = (price for price in server_type["prices"] if price["location"] == location)
    return Description(node, next((float(price["price_hourly"]["net"]) for price in prices), None))
