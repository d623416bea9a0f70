"""Our name in SGLang's flags and registries."""

NAME = "atom"
