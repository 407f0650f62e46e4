"""Limits on what is stored. Together they keep every reply under the autoscaler's 4 MiB."""

MAX_POOLS = 1_000
MAX_POOL_SIZE = 10_000
# A pool also holds machines that are being deleted, and adopts machines above its max.
MAX_RECORDS = 14_000
MAX_NAME_BYTES = 128
MAX_PROVIDER_ID_BYTES = 253
# A change that may be split goes in transactions of this many machines.
MACHINES_PER_WRITE = 500
