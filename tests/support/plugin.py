"""Installs a driver of the tests as a third party's package would, by an entry point."""

from pathlib import Path


def install_driver(folder, kind, driver):
    """Return the environment under which `driver.type` may be `kind`."""
    metadata = folder / f"{kind}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {kind}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[autoscaler_adapter.drivers]\n{kind} = {driver.__module__}:{driver.__name__}\n"
    )
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}
