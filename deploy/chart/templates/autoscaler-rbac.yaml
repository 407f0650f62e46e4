{{- define "adapter.autoscaler.rules" }}
{{- $minor := include "adapter.autoscaler.minor" . | int }}
{{- $flags := include "adapter.autoscaler.flags" . | fromYaml }}
cluster:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # What its scheduler and its drain rules read. From 1.33 it hangs at start if one is missing.
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes, pods, replicationcontrollers, services]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [daemonsets, replicasets, statefulsets]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses{{ if ge $minor 32 }}, volumeattachments{{ end }}]
    verbs: [get, list, watch]
  {{- if or (ge $minor 34) (eq (get $flags "enable-dynamic-resource-allocation" | toString) "true") }}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceslices]
    verbs: [get, list, watch]
  {{- end }}
namespace:
  # A create cannot be limited by name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create{{ if contains "priority" (toString $flags.expander) }}, list, watch{{ end }}]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [get, update, delete]
  {{- if get $flags "leader-elect" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cluster-autoscaler]
    verbs: [get, update]
  {{- end }}
{{- end }}
{{- if .Values.autoscaler.enabled }}
{{- include "adapter.account" (dict
  "root" . "component" "autoscaler" "suffix" "-autoscaler"
  "account" (include "adapter.isSidecar" . | empty | ternary "" (include "adapter.name" .))
  "rules" (include "adapter.autoscaler.rules" . | fromYaml)) }}
{{- end }}
