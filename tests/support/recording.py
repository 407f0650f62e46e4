"""The scene in which an autoscaler's requests are recorded, and later replayed.

Its machines exist beforehand, so their names are the same in every run.
"""

from tests.support.scripted import ScriptedBackend

SERVICE = "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/"
TAINT = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}


def pools(folder):
    stuck = ScriptedBackend(folder / "stuck")
    stuck.script("create", act=False)
    return {
        "idle": {
            "driver": ScriptedBackend(folder / "idle", ["idle-1"]).driver,
            "node": {"gpu": {"count": 1, "type": "nvidia-l4"}},
            "options": {"scaleDownUnneededTime": "2s"},
        },
        "stuck": {
            "driver": stuck.driver,
            "max": 5,
            "node": {"labels": {"team": "batch"}, "taints": [TAINT]},
            "pricePerHour": 0.25,
        },
    }
