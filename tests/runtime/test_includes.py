"""`#include` lines keep to the layers: shared headers know no operation, and no operation knows another."""

import re
from pathlib import Path

import atom_backend

PACKAGE = Path(atom_backend.__file__).parent


def test_device_code_includes_only_shared_headers_and_its_own_operations():
    includes = [
        (path.relative_to(PACKAGE), Path(header))
        for path in (*PACKAGE.rglob("*.cu"), *PACKAGE.rglob("*.cuh"))
        for header in re.findall(r'#\s*include\s*["<](.+)[">]', path.read_text())
    ]
    assert includes
    against_the_layers = [
        f"{source} includes {header}"
        for source, header in includes
        if ".." in header.parts or (header.parts[0] != "kernels" and header.parts[:2] != source.parts[:2])
    ]
    assert not against_the_layers
