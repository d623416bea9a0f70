"""`atom-backend accuracy`: starts real servers, evaluates them, and reports."""
