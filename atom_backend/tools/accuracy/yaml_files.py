"""Reads a user's YAML file as text, lists and mappings, within limits that aliases cannot get round."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

MOST_BYTES, MOST_VALUES, MOST_LEVELS = 4_000_000, 200_000, 50
_TOO_LARGE = f"holds over {MOST_BYTES // 10**6} MB or {MOST_VALUES:,} values, counting each use of an alias"
_TOO_DEEP = f"nests more than {MOST_LEVELS} levels deep, counting aliases"


class BadYaml(ValueError):
    pass


class Folded(str):
    """Text whose lines YAML has joined."""


class TextLoader(yaml.BaseLoader):
    """Keeps every scalar as it was typed, so that the flag value 0.10 stays 0.10 and `no` stays `no`."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.buffer: str = self.buffer.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page

    def construct_scalar(self, node: Any) -> str:
        text = str(super().construct_scalar(node))
        return Folded(text) if node.style != "|" and node.end_mark.line > node.start_mark.line else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        own, names = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        inherited = own.pop("<<", [])
        for parent in inherited if isinstance(inherited, list) else [inherited]:
            if not isinstance(parent, dict):
                raise yaml.MarkedYAMLError(problem="<< needs a mapping", problem_mark=node.start_mark)
            own = parent | own
        return own


def _check_limits(root: yaml.Node) -> None:
    @cache
    def written_out(node: yaml.Node) -> tuple[int, int, int]:
        """Its characters, values and levels."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value), 1, 0
        children = [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
        characters, values, levels = zip((0, 1, 0), *map(written_out, children), strict=True)
        if sum(characters) > MOST_BYTES or sum(values) > MOST_VALUES:
            raise yaml.MarkedYAMLError(problem=_TOO_LARGE, problem_mark=node.start_mark)
        if max(levels) >= MOST_LEVELS:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=node.start_mark)
        return sum(characters), sum(values), max(levels) + 1

    written_out(root)


def _only_document(loader: Any) -> Any:
    """A stray `---` starts an empty one."""
    roots = []
    while loader.check_node():
        if (root := loader.get_node()).value:
            roots.append(root)
    if len(roots) > 1:
        raise yaml.MarkedYAMLError(problem="a second document follows ---", problem_mark=roots[1].start_mark)
    if not roots:
        return None
    _check_limits(roots[0])
    return loader.construct_document(roots[0])


def read_yaml(path: Path, loader: type[yaml.BaseLoader] = TextLoader) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise yaml.MarkedYAMLError(problem=_TOO_LARGE)
        return _only_document(loader(raw))
    except OSError as error:
        raise BadYaml(f"{path}: {error.strerror}") from None
    except ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise BadYaml(f"{path}, line {line}: not UTF-8 text ({error.reason}); save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; text that holds ': ' goes on lines of its own, after >-" if "mapping values" in str(error) else ""
        raise BadYaml(f"{path}{place}: {error.problem}{hint}") from None
    except (ValueError, OverflowError) as error:  # the scanner's, for an escape that is no character
        raise BadYaml(f"{path}: holds an escape or a number that is out of range ({error})") from None
    except RecursionError:
        raise BadYaml(f"{path}: {_TOO_DEEP}") from None
