"""Teams of neighbouring tokens whose picks slide over the same keys. See ranges.cuh."""
