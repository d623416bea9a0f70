"""`atom-backend bench`. Nothing on the serving path imports this package."""
