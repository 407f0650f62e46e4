"""The values that everything else works on: machines, pools, listings, changes and errors."""
