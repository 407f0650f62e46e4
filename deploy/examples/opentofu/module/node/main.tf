# Everything that belongs to one machine.

variable "name" { type = string }
variable "image" { type = string }
variable "user_data" { type = string }
variable "labels" { type = map(string) }

# This stands for a server. Put your provider's resource in its place.
resource "terraform_data" "server" {
  input            = { hostname = var.name, labels = var.labels, user_data = var.user_data }
  triggers_replace = var.image

  # Only the apply that makes a machine has its user data. For a real server: [user_data]
  lifecycle { ignore_changes = [input] }
}

# The driver reads the Node's providerID here, and then takes the machine to be up.
resource "terraform_data" "provider_id" {
  input = "example://${terraform_data.server.id}"
}
