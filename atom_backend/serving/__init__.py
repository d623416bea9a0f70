"""What the engines' plugins share. Nothing here imports an engine."""
