"""Reading tables as people save them, and choosing among them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from atom_backend import DecodePlan
from atom_backend.ops.decode.tuning import lookup
from atom_backend.ops.decode.tuning.table import DamagedTable, SplitPolicy, read_table
from atom_backend.runtime.devices import H100, Processor, processor_of

# A table as release 0.1.0 wrote them. Do not update it.
VERSION_1 = Path(__file__).with_name("version_1.json")
TEXT = VERSION_1.read_text()
H200 = Processor("NVIDIA H200", "cuda", 90, sm_count=132, shared_bytes=232_448)
OWN = SplitPolicy(least_tiles=7, slack=0.5, start_cost=3, margin=4)


def write_own(path, processor, **changes):
    fields = {"format_version": 2, "gpu": processor.name, "sm_count": processor.sm_count, "triton": "3.8"}
    path.write_text(json.dumps(fields | {"decode": {"16": OWN.model_dump()}} | changes))


def test_version_1_opens_whole_and_serves(folder):
    assert read_table(VERSION_1).model_dump(mode="json", exclude_defaults=True) == json.loads(TEXT)
    (folder / "old.json").write_text(TEXT.replace('"margin": 1', '"margin": 9'))
    policy = SplitPolicy(least_tiles=1, slack=0.04, start_cost=1, margin=9)
    for is_fp8 in (False, True):
        assert lookup.tuning_for(H200, is_fp8).policies == {16: policy, 32: policy, 64: policy}


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        re.sub(r'"\w+":', lambda name: name[0].upper(), TEXT).encode(),
        re.sub(r": ([\d.]+)", r': "\1"', TEXT).encode(),
        re.sub(r": (\d+)([,\n])", r": \1.0\2", TEXT).encode(),
        re.sub(r'"([^"]+)"', r'" \1 "', TEXT).encode(),
        TEXT.replace('"3.8"', "3.8").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "upper case", "quoted numbers", "whole floats", "padding", "unquoted version"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "table.json").write_bytes(saved)
    assert saved != TEXT.encode() and read_table(tmp_path / "table.json") == read_table(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"least_tiles": 1', '"least_tiles": 0', "field decode.16.least_tiles is 0; expected greater than"),
        ('"least_tiles": 1', '"least_tiles": 1.5', "field decode.16.least_tiles is 1.5"),
        ('"margin": 1', '"margin": true', "field decode.16.margin is true; expected a number"),
        ('"margin": 1', '"margin": 4294967297', "field decode.16.margin is 4294967297"),
        ("0.04", '"0,04"', 'field decode.16.slack is "0,04"; expected a number, with a point'),
        ("0.04", "NaN", "field decode.16.slack is NaN"),
        ('"slack"', '"slak"', "field decode.16.slack is missing; field decode.16.slak is unknown"),
        ('"16"', '"48"', "field decode.48 is 48; expected 16, 32 or 64"),
        ('"gpu"', '"GPU": "A", "gpu"', "field gpu is given twice"),
        ('"32"', '"16.0"', "field 16 is given twice"),
        ('"format_version": 1,', "", "field format_version is missing"),
        ("132,", "132", "not JSON at line 5, column 3"),
        (TEXT, "", "not JSON at line 1"),
        (TEXT, "[]", "expected an object with the fields"),
        ("H200", "H200\xe9", "save it as UTF-8"),
    ],
    ids=lambda value: value[:24],
)
def test_a_damaged_table_stops_a_plan_and_names_the_file_and_field(folder, device, old, new, message):
    (folder / "mine.json").write_bytes(TEXT.replace(old, new, 1).encode("latin-1"))
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        DecodePlan(max_requests=1, heads=16, device=device)
    assert str(folder / "mine.json") in str(error.value)


def test_a_batch_invariant_plan_ignores_a_damaged_table(folder, device):
    (folder / "mine.json").write_text("{")
    plan = DecodePlan(max_requests=1, heads=16, batch_invariant=True, device=device)
    plan.update(torch.tensor([100], dtype=torch.int32, device=device))
    assert plan.state.layout.tile_rows == 16


@pytest.mark.parametrize("settings", [{}, {"num_splits": 2}, {"max_tokens": 3}])
def test_a_plan_takes_numpy_sizes(folder, device, settings):
    sizes = {"max_requests": 2, "heads": 4, "max_seqlen_q": 2, "kv_lora_rank": 512} | settings
    plan = DecodePlan(**{name: np.int64(size) for name, size in sizes.items()}, device=device)
    assert plan.state.layout == DecodePlan(**sizes, device=device).state.layout


@pytest.mark.parametrize(
    ("processor", "name"),
    [
        (H100, "h100.json"),
        (H200, "h200.json"),
        (Processor("NVIDIA H200 NVL", "cuda", 90, sm_count=132, shared_bytes=232_448), "h200.json"),
        (Processor("NVIDIA A100", "cuda", 80, sm_count=108, shared_bytes=166_912), "h200.json"),
    ],
)
def test_a_gpu_gets_its_own_shipped_table_or_else_the_h200s(folder, processor, name):
    table = read_table(lookup.SHIPPED_FOLDER / name)
    assert lookup.tuning_for(processor, False).policies == table.decode
    assert lookup.tuning_for(processor, True).policies == table.decode_fp8


def test_the_users_table_comes_first_and_the_shipped_ones_fill_its_gaps(folder, caplog):
    write_own(folder / "MINE.JSON", H200, gpu="nvidia  h200", tile_rows={"32": 16})
    write_own(folder / "another.json", H200, gpu="NVIDIA A100", decode={"32": OWN.model_dump()})
    tuning, shipped = lookup.tuning_for(H200, False), next(iter(lookup.shipped_tables(H200).values()))
    assert (tuning.policies[16], tuning.policies[32], tuning.tile_rows[32]) == (OWN, shipped.decode[32], 16)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "NVIDIA A100"}, "fields gpu and sm_count are 'NVIDIA A100' and 132"),
        ({"sm_count": 60}, "fields gpu and sm_count are 'NVIDIA H200' and 60"),
        ({"format_version": 99, "novelty": 1}, "field format_version is 99; expected 1, 2 or 3"),
    ],
)
def test_a_foreign_table_is_passed_over_with_a_warning(folder, caplog, changes, message):
    write_own(folder / "theirs.json", H200, **changes)
    assert lookup.tuning_for(H200, False).policies[16] != OWN
    assert message in caplog.text and str(folder / "theirs.json") in caplog.text


def test_tuning_only_bf16_leaves_the_shipped_fp8_constants(folder, tmp_path, monkeypatch):
    shipped = OWN.model_copy(update={"margin": 9})
    write_own(tmp_path / "shipped.json", H200, decode_fp8={"16": shipped.model_dump()})
    monkeypatch.setattr(lookup, "SHIPPED_FOLDER", tmp_path)
    write_own(folder / "mine.json", H200, decode={"16": OWN.model_dump(), "32": OWN.model_dump()})
    assert lookup.tuning_for(H200, True).policies == {16: shipped, 32: OWN}


def test_two_tables_for_one_gpu_are_refused(folder):
    for name in ("a.json", "b.json"):
        write_own(folder / name, H200)
    with pytest.raises(DamagedTable, match=r"a\.json and .*b\.json: field gpu is the same"):
        lookup.tuning_for(H200, False)


def test_the_default_folder_may_be_absent_but_a_named_one_should_exist(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("ATOM_TUNING_DIR")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert lookup.user_folder() == tmp_path / "atom-backend" / "tuning"
    assert lookup.tuning_for(H200, False).policies and "ATOM_TUNING_DIR" not in caplog.text
    monkeypatch.setenv("ATOM_TUNING_DIR", str(tmp_path / "typo"))
    assert lookup.tuning_for(H200, False).policies and f"ATOM_TUNING_DIR is {tmp_path / 'typo'}" in caplog.text


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_unknown_gpu_gets_every_policy_but_no_tile(folder, is_fp8):
    tuning = lookup.tuning_for(Processor("an unknown GPU", "cuda", 100, 148, 232_448), is_fp8)
    assert sorted(tuning.policies) == [16, 32, 64] and not tuning.tile_rows


def test_a_tile_that_cannot_serve_the_rows_is_ignored(folder, device):
    write_own(folder / "mine.json", processor_of(device), tile_rows={"16": 64})
    assert DecodePlan(max_requests=1, heads=16, device=device).state.layout.tile_rows == 16


def test_show_prints_what_a_server_would_use(command, folder, device):
    write_own(folder / "mine.json", processor_of(device))
    result = command("tune", "--show")
    assert result.exit_code == 0 and f"bf16, tiles of 16 rows: {OWN}" in result.output


def test_show_names_a_damaged_table(command, folder):
    (folder / "mine.json").write_text("{}")
    result = command("tune", "--show")
    assert result.exit_code == 2 and "mine.json: field format_version is missing" in result.output
