# Run it with: autoscaler-adapter serve --config adapter.yaml
cluster: example
pools:
  - name: files
    min: 1
    max: 10
    node: {cpu: 2, memory: 4Gi, ephemeralStorage: 20Gi}
    driver:
      type: exec
      command: [./machines.py]
      params: {folder: machines, room: 3}
