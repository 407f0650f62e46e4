{{- define "adapter.rules" }}
cluster:
  # To fill in a providerID, and to delete the Node of a machine that is gone.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, delete]
  # To report conditions, joins and replacements as Events, in the namespace `default`.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if include "adapter.joins" . }}
  # To say that a machine which has not joined is waiting for its certificate.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list]
  {{- end }}
  {{- if include "adapter.drains" . }}
  # To drain the Node of a machine that is replaced.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  # The rest is for `doctor`: the autoscaler's rights, its restarts and its status.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
namespace:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [get]
{{- end }}
{{- include "adapter.account" (dict
  "root" . "component" "adapter" "suffix" ""
  "annotations" .Values.adapter.serviceAccountAnnotations
  "rules" (include "adapter.rules" . | fromYaml)) }}
