"""The shipped accuracy cases' command lines, through vLLM's own parser and the support check."""

from types import SimpleNamespace

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from atom_backend.tools.accuracy import ranks
from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.servers import LOOPBACK, start_server, with_atom


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


@pytest.mark.parametrize("case", select(engine="vllm"), ids=lambda case: case.name)
def test_vllm_takes_both_servers_flags(parser, case, model, tmp_path):
    for flags, backend in (with_atom(case.args), "atom"), (case.parity.stock_args or case.args, None):
        server = start_server(
            "vllm", model, flags, {}, tmp_path / "log", lambda words, *_: SimpleNamespace(words=words)
        )
        parsed = parser.parse_args(server.process.words[3:])
        parsed.model = parsed.model_tag
        assert (parsed.host, parsed.attention_backend) == (LOOPBACK, backend)
        assert AsyncEngineArgs.from_cli_args(parsed).profiler_config.torch_profiler_dir == str(server.profile_folder)


def test_vllm_takes_the_flags_of_ranks_that_share_a_gpu(parser, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "gpu_count", lambda _: 1)
    (case,) = select(["vllm-v32-tp2"])
    with ranks.nodes_for("vllm", case.ranks, ranks.Node(case.args, {}), tmp_path) as nodes:
        parsed = [parser.parse_args(["serve", "model", *node.flags]) for node in nodes]
    assert [(each.nnodes, each.node_rank, each.headless) for each in parsed] == [(2, 0, False), (2, 1, True)]
    assert {(each.master_addr, each.tensor_parallel_size) for each in parsed} == {(LOOPBACK, 2)}
