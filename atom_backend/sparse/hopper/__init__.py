"""The Hopper tier of sparse MLA: dense decode's main loop behind a gathering loader."""
