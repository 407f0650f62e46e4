# The lab's network plugin. As with any other, a Node is Ready only once this has run on it.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pod-network, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: pod-network}
  template:
    metadata:
      labels: {app: pod-network}
    spec:
      hostNetwork: true
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 1
      volumes:
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
      containers:
        - name: configure
          image: localhost/pause:lab
          volumeMounts: [{name: cni, mountPath: /cni}]
          env:
            - name: ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - name: CONFIG
              value: |
                {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
                  {"type": "host-local", "subnet": "%s", "routes": [{"dst": "0.0.0.0/0"}]}}]}
          command:
            - sh
            - -ec
            - printf "$CONFIG" "10.71.${ADDRESS##*.}.0/24" >/cni/pods.conflist; exec sleep infinity
