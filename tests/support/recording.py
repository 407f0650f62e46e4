"""The scene in which an autoscaler's requests are recorded, and later replayed.

Its machines exist beforehand, so their names are the same in every run.
"""

from tests.support.folder_backend import FolderBackend

SERVICE = "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/"
TAINT = {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}


def pools(folder):
    return {
        "idle": {
            "driver": FolderBackend(folder / "idle", ["idle-1"]).driver,
            "node": {"gpu": {"count": 1, "type": "nvidia-l4"}},
            "options": {"scaleDownUnneededTime": "2s"},
        },
        "stuck": {
            "driver": FolderBackend(folder / "stuck", room=0).driver,
            "max": 5,
            "node": {"labels": {"team": "batch"}, "taints": [TAINT]},
            "pricePerHour": 0.25,
        },
    }
