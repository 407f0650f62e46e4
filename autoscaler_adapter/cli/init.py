"""`init`: a config to start from."""

import shlex
from contextlib import suppress
from importlib.resources import files

from autoscaler_adapter.cli.options import DEFAULT_CONFIG, PROGRAM, ConfigFile
from autoscaler_adapter.cli.schema import schema_text
from autoscaler_adapter.core.model.errors import AdapterError
from autoscaler_adapter.util.text import printable

_SCHEMA = "adapter.schema.json"  # the first line of the starter names it


def init(config_file: ConfigFile = DEFAULT_CONFIG) -> None:
    """Write a config with simulated pools, ready to serve, and its schema for editors."""
    starter = files("autoscaler_adapter.cli").joinpath("starter.yaml").read_bytes()
    try:
        if not config_file.parent.exists():
            config_file.parent.mkdir(parents=True)
        with config_file.open("xb") as stream:
            stream.write(starter)
        with suppress(FileExistsError), config_file.with_name(_SCHEMA).open("x") as schema:
            schema.write(schema_text())
    except FileExistsError:
        cause = f"{config_file} exists, and was left as it is"
        raise AdapterError(cause, "name a new file with --config") from None
    except OSError as error:
        cause = f"cannot write {config_file} ({error.strerror})"
        raise AdapterError(cause, "name another file with --config") from None
    flag = "" if config_file == DEFAULT_CONFIG else f" --config {shlex.quote(str(config_file))}"
    print(printable(f"Wrote {config_file}. Next: {PROGRAM} serve{flag}"))
