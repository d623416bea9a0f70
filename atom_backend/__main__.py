from atom_backend.cli import app

app(prog_name="atom-backend")
