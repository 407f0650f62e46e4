# Run it with: autoscaler-adapter serve --config adapter.yaml
cluster: example
pools:
  - name: files
    min: 1
    max: 10
    driver:
      type: exec
      command: [./machines.py]
      describe: true # so the pool needs no `node`
      params: {folder: machines, room: 3}
