{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "adapter.globalName" . }}
  labels: {{- include "adapter.labels" (list . "adapter") | nindent 4 }}
value: 1000000000
description: A full cluster cannot grow without these pods, so they displace others.
{{- end }}
