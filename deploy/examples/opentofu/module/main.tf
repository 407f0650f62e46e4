# With no backend block, each pool's state is under terraform.tfstate.d/ in this folder.
# For real machines, add a backend that has workspaces and locking, and your providers.

# The driver sets these three. With a default for nodes, an apply by hand would destroy them all.
variable "nodes" { type = set(string) }
variable "cluster" { type = string }
variable "pool" { type = string }

variable "image" { type = string }

module "node" {
  source   = "./node"
  for_each = var.nodes

  name   = each.key
  image  = var.image
  labels = { cluster = var.cluster, pool = var.pool }
}
