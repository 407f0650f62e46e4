{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
{{- $labels := set (include "adapter.labels" (list . "adapter") | fromYaml) "grafana_dashboard" "1" }}
{{- include "adapter.overlay" (list $labels $dashboard.labels) }}
{{- $annotations := dict }}
{{- include "adapter.overlay" (list $annotations $dashboard.annotations) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "adapter.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
data:
  autoscaler-adapter.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
