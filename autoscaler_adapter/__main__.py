from autoscaler_adapter.cli import main

main()
