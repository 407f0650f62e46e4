{{- range include "adapter.secrets.handedOver" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  annotations:
    helm.sh/resource-policy: keep
type: {{ quote .type }}
data: {{- toYaml .data | nindent 2 }}
{{- end }}
