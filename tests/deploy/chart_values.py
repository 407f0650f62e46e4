"""Values that the chart's tests share."""

SCRIPT = "#!/bin/sh\n\techo '{\"machines\": []}' # <é> {{ .Values }}  \n\n"
POOL = {"name": "general", "max": 5, "node": {"cpu": 4, "memory": "16Gi"}}
DRIVER = {"type": "exec", "command": ["./machines.sh"], "env": {"TOKEN": "${TOKEN}"}}
# Every value of the first chart.
FULL = {
    "config": {
        "cluster": "prod",
        "pools": [{**POOL, "driver": DRIVER, "timeouts": {"create": "20m", "join": "10m"}}],
        "reconcile": {"interval": "5s"},
        "gpuLabel": "example.com/gpu",
    },
    "files": {"machines.sh": SCRIPT},
    "image": {"repository": "registry.example/adapter", "tag": "1", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"role": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "Exists"}]}]
            }
        }
    },
    "priorityClassName": "system-cluster-critical",
    "adapter": {
        "replicas": 3,
        "env": [{"name": "ZONE", "value": "a"}],
        "envFrom": [{"secretRef": {"name": "cloud"}}],
        "volumes": [{"name": "cloud", "secret": {"secretName": "cloud"}}],
        "volumeMounts": [{"name": "cloud", "mountPath": "/run/secrets/cloud"}],
        "podAnnotations": {"a": "b"},
        "serviceAccountAnnotations": {"a": "b"},
        "resources": {"limits": {"memory": "1Gi"}},
    },
    "autoscaler": {
        "replicas": 2,
        "image": {"tag": "v1.36.1"},
        "args": {"expander": "priority", "cores-total": "0:64", "max-nodes-total": 1000000},
    },
    "mongodb": {"credentialsSecret": "mongo", "storage": {"size": "1Gi", "className": "fast"}},
    "tls": {"source": "certManager"},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
# Also the quickest to render, with no keys to make.
OWN_SECRETS = {"tls": {"source": "existing"}, "mongodb": {"uriSecret": "mongo"}}
JOIN = {"method": "kubeadm", "server": "https://10.0.0.2:6443"}
DIGEST = "sha256:" + "0a" * 32
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _own_settings(component):
    return {
        "podLabels": {"part": component},
        "podAnnotations": {"part": component},
        "nodeSelector": {"part": component},
        "env": [{"name": "HOME", "value": f"/home/{component}"}],
        "envFrom": [{"configMapRef": {"name": component}}],
        "volumes": [{"name": "home", "emptyDir": {}}],
        "volumeMounts": [{"name": "home", "mountPath": f"/home/{component}"}],
        "initContainers": [{"name": "copy", "image": component, "securityContext": RESTRICTED}],
    }


CUSTOM = {
    "config": {"cluster": "prod", "pools": [{**POOL, "driver": DRIVER, "join": JOIN}]},
    "commonLabels": {"team": "platform", "ticket": "007"},
    "podLabels": {"mesh": "off", "part": "any"},
    "podAnnotations": {"scrape": "true"},
    "nodeSelector": {"role": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "topologySpreadConstraints": [
        {"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}
    ],
    "podSecurityContext": {"runAsUser": 1_000_660_000, "fsGroup": None},
    "securityContext": {"readOnlyRootFilesystem": False},
    "image": {"digest": DIGEST},
    "adapter": _own_settings("adapter") | {"priorityClassName": "system-cluster-critical"},
    "autoscaler": _own_settings("autoscaler") | {"image": {"digest": DIGEST}, "tolerations": []},
    "mongodb": _own_settings("mongodb")
    | {"image": {"digest": DIGEST}, "podSecurityContext": {"runAsUser": 1001}},
    "tls": {"source": "existing"},
}
SIDECAR = {
    "layout": "sidecar",
    "adapter": {"replicas": 1},
    "autoscaler": {"priorities": {"100": [r"^own\.\d+$"], "50": None, "0": [".*"]}},
    "dashboard": {"enabled": True},
}
EXAMPLES = {
    "default": {},
    "full": FULL,
    "custom": CUSTOM,
    "own-secrets": OWN_SECRETS,
    "sidecar": SIDECAR,
}
# Unusual spellings that the first chart passed on, and the adapter reads.
LOOSE = OWN_SECRETS | {
    "config": {
        "cluster": "Prod_1.eu",
        "reconcile": {"interval": "1m30s", "lostAfter": 0},
        "pools": [
            {
                "name": 2024,
                "min": None,
                "max": "${SIZE}",
                "paused": "no",
                "pricePerHour": "0.5",
                "options": None,
                "node": {
                    "cpu": 0.5,
                    "memory": 17_179_869_184,
                    "ephemeralStorage": "${SIZE}0Gi",
                    "pods": "64",
                    "labels": {"spot": True, "rack": 7, "role": ""},
                    "taints": [{"key": "spot", "value": True, "effect": "NoSchedule"}],
                },
                "driver": {"type": "exec", "command": ["sleep", 1], "env": {"RETRIES": 3}},
            }
        ],
    }
}
