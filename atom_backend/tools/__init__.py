"""The `atom-backend` command. Nothing on the serving path imports this package."""
