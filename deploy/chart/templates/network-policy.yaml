{{- if .Values.networkPolicy.enabled }}
{{- $name := include "adapter.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "adapter.labels" (list . "adapter") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "adapter.selector" (list . "adapter") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8087}]
    {{- if include "adapter.isSidecar" . }}
    - ports: [{port: 8085}]
    {{- else }}
    - ports: [{port: 8086}]
      from:
        {{- if .Values.autoscaler.enabled }}
        - podSelector:
            matchLabels: {{- include "adapter.selector" (list . "autoscaler") | nindent 14 }}
        {{- else }}
        - podSelector: {}
        {{- end }}
    {{- end }}
{{- if not .Values.mongodb.uriSecret }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-mongodb
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "adapter.labels" (list . "mongodb") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "adapter.selector" (list . "mongodb") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 27017}]
      from:
        {{- range list "adapter" "mongodb" }}
        - podSelector:
            matchLabels: {{- include "adapter.selector" (list $ .) | nindent 14 }}
        {{- end }}
{{- end }}
{{- end }}
