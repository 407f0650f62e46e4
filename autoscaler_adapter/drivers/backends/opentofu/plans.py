"""Inspecting a plan before it is applied. It may hold secrets, so only addresses are quoted."""

from collections.abc import Mapping
from typing import Any

from autoscaler_adapter.drivers import ErrorKind, Fault
from autoscaler_adapter.drivers.backends.opentofu.logs import Faults
from autoscaler_adapter.drivers.backends.opentofu.state import MARKER, address, machine_of

Changes = Mapping[str, bool]
"""By machine: true to create it, false to destroy it."""
UserData = Mapping[str, str]
"""By machine. It is empty for one that gets none."""
USER_DATA_VARIABLE = "user_data_by_node"


def refusals(plan: Mapping[str, Any], changes: Changes) -> Faults:
    """Why a plan must not be applied. Whatever is not allowed here is refused."""
    faults: Faults = {}
    addresses = set()
    for entry in plan.get("resource_changes", ()):
        if entry["mode"] != "managed":
            continue
        addresses.add(at := entry["address"])
        name, actions = machine_of(at), entry["change"]["actions"]
        if machine_of(entry.get("previous_address", at)) != name:
            name, actions = None, ["move"]
        if name is None:
            allowed, why = ["create"], "which is shared; apply that change yourself"
        elif name not in changes:
            name, allowed, why = None, [], "which was not to change; keep the nodes independent"
        elif changes[name]:
            allowed, why = ["create", "update"], "and a create destroys nothing; remove the machine"
        else:
            allowed, why = ["delete"], "which was to be destroyed; correct the module"
        if not set(actions) <= {"no-op", *allowed}:
            message = f"refused a plan that would {' and '.join(actions)} {at}, {why}"
            faults.setdefault(name, Fault(ErrorKind.INVALID, message))
    for name, wanted in changes.items():
        if wanted and (marker := f"{address(name)}.{MARKER}") not in addresses:
            hint = f'the module needs `module "node"` with for_each = var.nodes, holding {MARKER}'
            faults.setdefault(name, Fault(ErrorKind.INVALID, f"the plan lacks {marker}; {hint}"))
    return faults


def user_data_refusals(plan: Mapping[str, Any], user_data: UserData) -> Faults:
    """A machine must get its user data, and keep it when a repeated create brings another token."""
    names = [name for name, text in user_data.items() if text]
    if USER_DATA_VARIABLE not in _declared(plan):
        cause = f"the module has no variable {USER_DATA_VARIABLE}"
        hint = "declare it as a map(string), and boot each machine with its entry"
        return dict.fromkeys(names, Fault(ErrorKind.INVALID, f"{cause}; {hint}"))
    faults: Faults = {}
    for entry in plan.get("resource_changes", ()):
        at, actions = entry["address"], entry["change"]["actions"]
        if (name := machine_of(at)) in names and {"update", "delete"} & set(actions):
            cause = f"refused a plan that would {' and '.join(actions)} {at}, which exists"
            hint = "put its user data under lifecycle.ignore_changes, and remove the machine"
            faults.setdefault(name, Fault(ErrorKind.INVALID, f"{cause}; {hint}"))
    return faults


def _declared(plan: Mapping[str, Any]) -> Mapping[str, Any]:
    return dict(plan["configuration"]["root_module"].get("variables", {}))


def ephemeral(plan: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that a plan does not hold. It shows their default, or nothing at all."""
    declared = _declared(plan)
    held = {name: entry.get("value") for name, entry in plan.get("variables", {}).items()}
    return {
        name: variables[name]
        for name in variables.keys() & declared.keys()
        if name not in held or held[name] == declared[name].get("default") != variables[name]
    }
