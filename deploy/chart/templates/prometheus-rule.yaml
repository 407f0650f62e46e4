{{- $rule := .Values.prometheusRule | default dict }}
{{- if $rule.enabled }}
{{- $labels := include "adapter.labels" (list . "adapter") | fromYaml }}
{{- include "adapter.overlay" (list $labels $rule.labels) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "adapter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
