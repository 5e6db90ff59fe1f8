"""The checks of `blockhfl doctor`. None of them disturbs the node's running service."""
