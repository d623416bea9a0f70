"""`sglang serve`, with the tests' probes. Spawned processes import this module too, so the scheduler has them."""

import importlib.util
import runpy
import sys

from tests.plugins.sglang import probes

probes.install()

if __name__ == "__main__":
    if importlib.util.find_spec("sglang.multimodal_gen"):
        sys.argv[1:1] = ["serve", "--model-type", "llm"]
        importlib.import_module("sglang.cli.main").main()
    else:  # the command needs SGLang's diffusion package; this is what it runs for a language model
        runpy.run_module("sglang.launch_server", run_name="__main__")
