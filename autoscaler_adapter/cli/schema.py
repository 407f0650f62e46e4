"""`schema`: the config's JSON Schema, for editors and linters."""

import json


def schema() -> None:
    """Print the JSON Schema of the config, with every driver's keys."""
    print(schema_text(), end="")


def schema_text() -> str:
    from autoscaler_adapter.drivers.schema import config_schema

    return json.dumps(config_schema(plug_ins=True), indent=2) + "\n"
