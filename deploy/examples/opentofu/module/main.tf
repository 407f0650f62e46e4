# With no backend block, each pool's state is under terraform.tfstate.d/ in this folder.
# For real machines, add a backend that has workspaces and locking, and your providers.

# The driver sets these four. With a default for nodes, an apply by hand would destroy them all.
variable "nodes" { type = set(string) }
variable "cluster" { type = string }
variable "pool" { type = string }
variable "user_data_by_node" {
  type      = map(string)
  default   = {}
  sensitive = true # it holds the machines' join tokens
}

variable "image" { type = string }

module "node" {
  source   = "./node"
  for_each = var.nodes

  name      = each.key
  image     = var.image
  user_data = lookup(var.user_data_by_node, each.key, "")
  labels    = { cluster = var.cluster, pool = var.pool }
}
