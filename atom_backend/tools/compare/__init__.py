"""`atom-backend compare`: the same loads on a stock server and on one with atom."""
