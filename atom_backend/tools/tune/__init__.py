"""`atom-backend tune`: measures this GPU, and fits a tuning table to it."""
