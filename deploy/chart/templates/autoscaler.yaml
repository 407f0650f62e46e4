{{- if .Values.autoscaler.enabled }}
{{- $name := printf "%s-autoscaler" (include "adapter.name" .) }}
{{- $labels := include "adapter.labels" (list . "autoscaler") }}
{{- $selector := include "adapter.selector" (list . "autoscaler") }}
{{- $generated := eq .Values.tls.source "generated" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
data:
  cloud-config.yaml: |
    address: {{ include "adapter.host" . }}:8086
    cert: /tls/tls.crt
    key: /tls/tls.key
    cacert: /tls/ca.crt
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.autoscaler.replicas }}
  # Without leader election, two must never run at once.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        {{- if $generated }}
        {{- include "adapter.certificates" . }}
        checksum/tls: {{ omit .certificates.client "tls.key" | toJson | sha256sum | quote }}
        {{- end }}
    spec:
      {{- include "adapter.podSpec" (list . "autoscaler") | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: cluster-autoscaler
          image: {{ printf "%s:%s" .Values.autoscaler.image.repository (include "adapter.autoscaler.tag" .) | quote }}
          command: [/cluster-autoscaler]
          args:
            {{- range $flag, $value := include "adapter.autoscaler.flags" . | fromYaml }}
            {{- range kindIs "slice" $value | ternary $value (list $value) }}
            - {{ printf "--%s=%s" $flag (kindIs "string" . | ternary . (toJson .)) | quote }}
            {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8085}
          {{- if not $generated }}
          startupProbe:
            httpGet: {path: /started, port: 8084}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          {{- end }}
          livenessProbe:
            httpGet: {path: /health-check, port: {{ $generated | ternary 8085 8084 }}}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.autoscaler.resources | nindent 12 }}
          {{- include "adapter.restricted" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/cluster-autoscaler, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
        {{- if not $generated }}
        - name: watch-certificates
          {{- include "adapter.sidecar" (list . "watch_certificates.py") | nindent 10 }}
          args: [/tls, "0.0.0.0:8084", "127.0.0.1:8085"]
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tls
          secret: {secretName: {{ include "adapter.name" . }}-client-tls}
{{- end }}
