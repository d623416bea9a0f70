from atom_backend.tools.cli import app

app(prog_name="atom-backend")
