"""Machines as instances of `module.node` in a user's OpenTofu or Terraform module."""

from autoscaler_adapter.drivers.backends.opentofu.driver import OpenTofuDriver

DRIVER = OpenTofuDriver
