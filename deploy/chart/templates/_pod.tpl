{{/*
A component's pod settings, as JSON: the chart's own, then those for every pod, then the component's.
The chart's own are not in values.yaml, since `helm upgrade --reuse-values` would not see them there.
Takes (list $ COMPONENT). The other templates of this file take the result.
*/}}
{{- define "adapter.pod" -}}
{{- $root := first . -}}
{{- $user := eq (last .) "mongodb" | ternary 999 65532 -}}
{{- $pod := dict
  "podSecurityContext" (dict
    "runAsNonRoot" true "runAsUser" $user "runAsGroup" $user "fsGroup" $user
    "seccompProfile" (dict "type" "RuntimeDefault"))
  "securityContext" (dict
    "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true
    "capabilities" (dict "drop" (list "ALL")))
  "topologySpreadConstraints" (list (dict
    "topologyKey" "kubernetes.io/hostname" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway"))
  "podLabels" (deepCopy ($root.Values.commonLabels | default dict)) -}}
{{- $shared := pick $root.Values
  "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints"
  "priorityClassName" "podLabels" "podAnnotations" "podSecurityContext" "securityContext" -}}
{{- include "adapter.overlay" (list $pod $shared) -}}
{{- include "adapter.overlay" (list $pod (get $root.Values (last .))) -}}
{{- $_ := set $pod "priorityClassName" ($pod.priorityClassName | default (include "adapter.globalName" $root)) -}}
{{- $_ = set $pod "selector" (include "adapter.selector" . | fromYaml) -}}
{{- range $key, $_ := $pod.selector -}}
{{- if hasKey ($pod.podLabels | default dict) $key -}}
{{- fail (printf "the chart finds its pods by the label %s; take it out of commonLabels and podLabels" $key) -}}
{{- end -}}
{{- end -}}
{{- toJson $pod -}}
{{- end }}

{{/* Takes (list POD ANNOTATIONS), with the chart's own annotations. */}}
{{- define "adapter.pod.metadata" -}}
{{- $pod := first . -}}
{{- include "adapter.overlay" (list (last .) $pod.podAnnotations) -}}
labels: {{- merge dict $pod.selector ($pod.podLabels | default dict) | toYaml | nindent 2 }}
annotations: {{- last . | toYaml | nindent 2 }}
{{- end }}

{{- define "adapter.pod.spec" -}}
enableServiceLinks: false
securityContext: {{- .podSecurityContext | default dict | toYaml | nindent 2 }}
{{- range .topologySpreadConstraints }}
{{- $_ := set . "labelSelector" (.labelSelector | default (dict "matchLabels" $.selector)) }}
{{- end }}
{{- range $key, $value := pick .
  "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity"
  "topologySpreadConstraints" "initContainers" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the values set in a pod's main container. Takes (list POD ENV), with the chart's own variables. */}}
{{- define "adapter.pod.container" -}}
{{- $pod := first . -}}
{{- $env := last . -}}
{{- range $yours := $pod.env -}}
{{- range $env }}{{ if eq .name $yours.name }}{{ $env = without $env . }}{{ end }}{{ end -}}
{{- $env = append $env $yours -}}
{{- end -}}
securityContext: {{- $pod.securityContext | default dict | toYaml | nindent 2 }}
{{- range $key, $value := set (pick $pod "envFrom" "resources") "env" $env }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* A container that runs a script of files/ on the adapter's Python. Takes (list $ POD SCRIPT). */}}
{{- define "adapter.pod.script" -}}
{{- $root := first . -}}
{{ include "adapter.image" $root }}
command:
  - python
  - -uc
  - | {{- $root.Files.Get (printf "files/%s" (last .)) | trim | nindent 4 }}
resources:
  requests: {cpu: 5m, memory: 48Mi}
securityContext: {{- (index . 1).securityContext | default dict | toYaml | nindent 2 }}
{{- end }}
