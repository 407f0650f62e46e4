{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "adapter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "adapter.labels" (list . "adapter") | fromYaml | merge (deepCopy (.Values.podMonitor.labels | default dict)) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "adapter.selector" (list . "adapter") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
