{{/* Fit for a Service, the longest suffix, and the labels of a StatefulSet's pods. */}}
{{- define "adapter.name" -}}
{{- $name := .Release.Name -}}
{{- if gt (len $name) 36 -}}
{{- fail "the release's name has more than 36 characters; choose a shorter one" -}}
{{- end -}}
{{- if and .Release.IsInstall (not (regexMatch "^[a-z][a-z0-9-]*$" $name)) -}}
{{- fail (printf "Services are named after the release, so %q will not do; choose a name that begins with a letter and has no dot" $name) -}}
{{- end -}}
{{- if contains .Chart.Name $name }}{{ $name }}{{ else }}{{ $name }}-adapter{{ end -}}
{{- end }}

{{/* For what has no namespace, or is in another. */}}
{{- define "adapter.globalName" -}}
{{ include "adapter.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "adapter.host" -}}
{{ include "adapter.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Not empty if the autoscaler runs in the adapter's pods. */}}
{{- define "adapter.isSidecar" -}}
{{- if eq (toString .Values.layout) "sidecar" -}}
{{- if not .Values.autoscaler.enabled -}}
{{- fail "in the sidecar layout only the chart's own autoscaler can reach the adapter; set autoscaler.enabled to true, or layout to separate" -}}
{{- end -}}
yes
{{- end -}}
{{- end }}

{{- define "adapter.socketFolder" -}}
/run/autoscaler-adapter
{{- end }}

{{- define "adapter.socket" -}}
unix:{{ include "adapter.socketFolder" . }}/grpc.sock
{{- end }}

{{/* Where the certificates come from. It is empty if there are none. */}}
{{- define "adapter.tlsSource" -}}
{{- if not (include "adapter.isSidecar" .) }}{{ .Values.tls.source }}{{ end -}}
{{- end }}

{{/* By version, since `helm template` is told that but not which kinds exist. */}}
{{- define "adapter.hasAdmissionPolicies" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}yes{{ end -}}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "adapter.selector" -}}
{{- $root := first . -}}
app.kubernetes.io/name: autoscaler-adapter
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "adapter.labels" -}}
{{- $root := first . -}}
{{- $labels := dict "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- include "adapter.overlay" (list $labels $root.Values.commonLabels) -}}
{{- include "adapter.overlay" (list $labels (include "adapter.selector" . | fromYaml)) -}}
{{- set $labels "app.kubernetes.io/managed-by" $root.Release.Service | toYaml -}}
{{- end }}

{{/*
Takes (list BASE OVER), and changes BASE: mappings merge deeply, null removes a key, and anything
else replaces it. Helm's own merge functions cannot remove a key.
*/}}
{{- define "adapter.overlay" -}}
{{- $base := first . -}}
{{- range $key, $value := last . -}}
{{- if kindIs "invalid" $value -}}
{{- $_ := unset $base $key -}}
{{- else if kindIs "map" $value -}}
{{- if not (kindIs "map" (get $base $key)) }}{{ $_ := set $base $key dict }}{{ end -}}
{{- include "adapter.overlay" (list (get $base $key) $value) -}}
{{- else -}}
{{- $_ := set $base $key $value -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes (list IMAGE TAG), where IMAGE has a repository and perhaps a digest. */}}
{{- define "adapter.imageName" -}}
{{- $image := first . -}}
{{- list (printf "%s:%s" $image.repository (last .)) $image.digest | compact | join "@" | quote -}}
{{- end }}

{{- define "adapter.image" -}}
image: {{ include "adapter.imageName" (list .Values.image (.Values.image.tag | default .Chart.AppVersion)) }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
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
