# Run it with: autoscaler-adapter serve --config adapter.yaml
cluster: example
pools:
  - name: workers
    min: 1
    max: 10
    node: {cpu: 2, memory: 4Gi, ephemeralStorage: 20Gi}
    driver:
      type: opentofu
      module: ./module
      variables: {image: debian-13}
