import os

USERS_ENVIRONMENT = dict(os.environ)  # before the engines' tests add their settings
