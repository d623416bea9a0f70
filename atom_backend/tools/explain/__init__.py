"""`atom-backend explain`: whether and how atom serves a launch command."""
