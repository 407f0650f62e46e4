# One kubeadm cluster with pools at Hetzner and at AWS. No pool states a size or a price: the
# drivers read them, with each pool's architecture, GPUs and zone, from the vendors' catalogues.
#
# Hetzner may bill in euros while AWS bills in dollars, and the price expander compares the bare
# numbers. Set `pricePerHour` on a pool where that would pick the wrong one.
cluster: prod
kubernetes: {inCluster: true}

defaults:
  min: 0
  max: 10

x-hetzner: &hetzner
  type: hetzner
  token: ${HCLOUD_TOKEN}
  location: fsn1
  image: os=node # the newest snapshot with this label, for each architecture
  sshKeys: [ops]
  networks: [prod]
x-join: &join {method: kubeadm, server: "https://10.0.0.2:6443"}

# AWS instances join through their launch templates. The GPU groups give their taint in the tag
# k8s.io/cluster-autoscaler/node-template/taint/nvidia.com/gpu.
x-aws: &aws {type: aws, region: eu-west-1}

pools:
  - name: small
    driver: {<<: *hetzner, serverType: cx23}
    join: *join
    min: 1
  - name: general
    driver: {<<: *hetzner, serverType: cpx32}
    join: *join
    max: 30
  - name: general-helsinki
    driver: {<<: *hetzner, serverType: cpx32, location: hel1}
    join: *join
  - name: database
    driver: {<<: *hetzner, serverType: ccx33, placementGroup: spread}
    join: *join
    node: {labels: {role: database}, taints: ["role=database:NoSchedule"]}
  - name: arm
    driver: {<<: *hetzner, serverType: cax21}
    join: *join
  - name: arm-large
    driver: {<<: *hetzner, serverType: cax41}
    join: *join

  - name: aws-general
    driver: {<<: *aws, group: prod-general}
  - name: aws-memory
    driver: {<<: *aws, group: prod-memory}
  - name: aws-arm
    driver: {<<: *aws, group: prod-arm}
  - name: aws-spot
    driver: {<<: *aws, group: prod-spot}
    max: 20
  - name: aws-gpu
    driver: {<<: *aws, group: prod-gpu}
    max: 4
  - name: aws-gpu-arm
    driver: {<<: *aws, group: prod-gpu-arm}
    max: 4
