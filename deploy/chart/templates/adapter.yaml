{{- define "adapter.env" }}
- {name: AUTOSCALER_ADAPTER_CONFIG, value: /etc/autoscaler-adapter/adapter.yaml}
- {name: HOME, value: /data}
{{- with .Values.mongodb.uriSecret }}
- name: MONGO_URI
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: uri}
{{- else }}
- name: MONGO_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "adapter.mongodb.secret" . | quote }}, key: password}
{{- end }}
{{- end }}
{{- $name := include "adapter.name" . }}
{{- $labels := include "adapter.labels" (list . "adapter") }}
{{- $selector := include "adapter.selector" (list . "adapter") }}
{{- $pod := include "adapter.pod" (list . "adapter") | fromJson }}
{{- $sidecar := include "adapter.isSidecar" . }}
{{- $autoscaler := include "adapter.pod" (list . "autoscaler") | fromJson }}
{{- $withAutoscaler := and $sidecar (gt (int .Values.autoscaler.replicas) 0) }}
{{- if $withAutoscaler }}
{{- range $key := list "volumes" "initContainers" }}
{{- $both := concat (get $pod $key | default list) (get $autoscaler $key | default list) | uniq }}
{{- $names := dict }}
{{- range $both }}
{{- if hasKey $names (toString .name) }}
{{- fail (printf "adapter.%s and autoscaler.%s go into one pod, and differ on %v; rename one" $key $key .name) }}
{{- end }}
{{- $_ := set $names (toString .name) true }}
{{- end }}
{{- $_ := set $pod $key $both }}
{{- end }}
{{- end }}
{{- if hasKey .Values.files "adapter.yaml" }}
{{- fail "files cannot hold adapter.yaml, which is made from config; choose another name" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    autoscaler-adapter/secrets: {{ include "adapter.secrets.names" . | quote }}
data:
  adapter.yaml: | {{- include "adapter.config" . | nindent 4 }}
  {{- range $file, $text := .Values.files }}
  {{ quote $file }}: {{ toJson $text }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.adapter.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict "checksum/restart" (include "adapter.config.restartChecksum" .) }}
      {{- if $withAutoscaler }}
      {{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
      {{- $_ = set $annotations "kubectl.kubernetes.io/default-container" "adapter" }}
      {{- end }}
      {{- include "adapter.pod.metadata" (list $pod $annotations) | nindent 6 }}
    spec:
      {{- include "adapter.pod.spec" $pod | nindent 6 }}
      serviceAccountName: {{ $name }}
      # OpenTofu needs this long to end an apply and unlock its state.
      terminationGracePeriodSeconds: 150
      containers:
        - name: adapter
          {{- include "adapter.image" . | nindent 10 }}
          args: [serve]
          {{- include "adapter.pod.container" (list $pod (include "adapter.env" . | fromYamlArray)) | nindent 10 }}
          ports:
            {{- if not $sidecar }}
            - {name: grpc, containerPort: 8086}
            {{- end }}
            - {name: http, containerPort: 8087}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            # Whole folders, since Kubernetes never updates a subPath.
            - {name: config, mountPath: /etc/autoscaler-adapter, readOnly: true}
            {{- if $sidecar }}
            - {name: grpc-socket, mountPath: {{ include "adapter.socketFolder" . }}}
            {{- else }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- with $pod.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- if $withAutoscaler }}
        # Either container may start first. The autoscaler's loops fail until the adapter answers.
        - {{- include "adapter.autoscaler.container" (list . $autoscaler) | nindent 10 }}
          ports:
            - {name: autoscaler, containerPort: 8085}
          livenessProbe:
            httpGet: {path: /health-check, port: 8085}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cloud-config, mountPath: /etc/cluster-autoscaler, readOnly: true}
            - {name: grpc-socket, mountPath: {{ include "adapter.socketFolder" . }}, readOnly: true}
            {{- with $autoscaler.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}, defaultMode: 365}  # r-xr-xr-x
        {{- if $sidecar }}
        - name: cloud-config
          configMap: {name: {{ $name }}-autoscaler}
        - {name: grpc-socket, emptyDir: {}}
        {{- else }}
        - name: tls
          secret: {secretName: {{ $name }}-server-tls}
        {{- end }}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $pod.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    {{- if not $sidecar }}
    - {name: grpc, port: 8086, targetPort: grpc}
    {{- end }}
    - {name: http, port: 8087, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
