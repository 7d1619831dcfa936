"""The implementation of each command, imported only when it runs. `ede_cli.arguments` declares them."""
