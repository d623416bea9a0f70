"""`atom-backend bench`: times each operation against its rivals."""
