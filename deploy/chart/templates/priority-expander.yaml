{{- $priorities := include "adapter.autoscaler.priorities" . }}
{{- if $priorities }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: cluster-autoscaler-priority-expander  # the only name that the autoscaler looks for
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "adapter.labels" (list . "autoscaler") | nindent 4 }}
data:
  priorities: | {{- trim $priorities | nindent 4 }}
{{- end }}
