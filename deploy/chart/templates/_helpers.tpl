{{/* Short enough for the longest suffix, and for the labels of a StatefulSet's pods. */}}
{{- define "adapter.name" -}}
{{- $name := .Release.Name -}}
{{- if gt (len $name) 36 -}}
{{- fail "the release's name has more than 36 characters; choose a shorter one" -}}
{{- end -}}
{{- if contains .Chart.Name $name }}{{ $name }}{{ else }}{{ $name }}-adapter{{ end -}}
{{- end }}

{{/* These three take (list $ COMPONENT). */}}
{{- define "adapter.selector" -}}
{{- $root := first . -}}
app.kubernetes.io/name: autoscaler-adapter
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "adapter.labels" -}}
{{- $root := first . -}}
{{ include "adapter.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "adapter.podSpec" -}}
{{- $root := first . -}}
{{- $user := eq (last .) "mongodb" | ternary 999 65532 -}}
priorityClassName: {{ $root.Values.priorityClassName | default (include "adapter.globalName" $root) | quote }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  fsGroup: {{ $user }}
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "adapter.selector" . | nindent 8 }}
{{- range $key, $value := pick $root.Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* For what has no namespace. */}}
{{- define "adapter.globalName" -}}
{{ include "adapter.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "adapter.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "adapter.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container that runs a script of files/ on the adapter's Python. Takes (list $ SCRIPT). */}}
{{- define "adapter.sidecar" -}}
{{- $root := first . -}}
{{ include "adapter.image" $root }}
command:
  - python
  - -uc
  - | {{- $root.Files.Get (printf "files/%s" (last .)) | trim | nindent 4 }}
resources:
  requests: {cpu: 5m, memory: 48Mi}
{{ include "adapter.restricted" $root }}
{{- end }}

{{- define "adapter.host" -}}
{{ include "adapter.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "adapter.mongodb.members" -}}
{{- $name := printf "%s-mongodb" (include "adapter.name" .) -}}
{{- range $n := until (int .Values.mongodb.members) -}}
{{ if $n }},{{ end }}{{ $name }}-{{ $n }}.{{ $name }}.{{ $.Release.Namespace }}.svc:27017
{{- end -}}
{{- end }}

{{- define "adapter.mongodb.secret" -}}
{{ .Values.mongodb.credentialsSecret | default (printf "%s-mongodb" (include "adapter.name" .)) }}
{{- end }}
