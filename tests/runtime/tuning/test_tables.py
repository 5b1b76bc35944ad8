"""The tables' format, and `flydsl tables check`."""

import csv
import dataclasses
import io

import pytest
from hypothesis import given, settings, strategies as st

from flydsl import cli
from flydsl.runtime.tuning import checks, tables

SHAPE = "dtype=bfloat16 experts=256 inner=768 topk=8 weights=fp8 width=3072"
VARIANTS = "sort=8 gate_up=n128k128s3w8 down=n128k128s4w4 reduction=ordered"
# Format 1, which every release must go on reading.
CLEAN = f"""version,operator,device,target,shape,tokens,variants,us,fallback_us,error,tag
1,flydsl::fused_moe,NVIDIA H100 80GB HBM3,sm_90,{SHAPE},4,{VARIANTS},79.10,1080.25,5.3e-03,mine
1,flydsl::fused_moe,NVIDIA H100 80GB HBM3,sm_90,{SHAPE},16,{VARIANTS},240.50,,,'007
"""


def saved(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / "table.csv"


def rewritten(change=lambda cells: cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(change, csv.reader(io.StringIO(CLEAN))))
    return text.getvalue()


def german():
    return rewritten(lambda cells: [cell.replace(".", ",").replace("e-", "E-") for cell in cells], delimiter=";")


def test_format_1(tmp_path):
    first, second = tables.read_table(saved(tmp_path, CLEAN))
    assert (first.key.tokens, first.us, first.fallback_us, first.error, first.tag) == (4, 79.1, 1080.25, 5.3e-3, "mine")
    assert dict(first.key.shape)["experts"] == 256 and first.variants["sort"] == "8"
    assert (second.fallback_us, second.tag) == (None, "007")


@pytest.mark.parametrize(
    "content",
    [
        german(),
        "\ufeffsep=;\r\nMy tuned kernels;;\r\n;;;\r\n" + german() + ";;;;\r\n",
        rewritten(lambda cells: [cell.replace(".", ",") for cell in cells]),
        rewritten(delimiter="\t"),
        rewritten(quoting=csv.QUOTE_ALL),
        rewritten(lambda cells: [f" {cell.upper()} " for cell in cells[:-1]] + cells[-1:]),
        rewritten(lambda cells: ["notes", *reversed(cells), "", ""]),
        CLEAN.replace("\n", "\r").replace(",16,", ",16.0,"),
        CLEAN.replace("mine\n", f"mine\n\n{CLEAN.splitlines()[0]}\n"),
    ],
    ids=range(9),
)
def test_what_a_spreadsheet_saves_reads_the_same(tmp_path, content):
    expected = tables.read_table(saved(tmp_path, CLEAN))
    assert tables.read_table(saved(tmp_path, content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",tokens", ",count"), "1:1: the header lacks the column tokens"),
        (CLEAN.replace(",error", ",us"), "1:10: the column us appears twice"),
        ("", "the header lacks the columns version"),
        (CLEAN.encode("utf-16"), "save it as 'CSV UTF-8'"),
        (CLEAN.replace("mine", '"mine'), "2:1: is not valid CSV"),
        (CLEAN.replace("\n1,", "\n2,", 1), "2:1: version: this row has format 2"),
        (CLEAN.replace(",16,", ',"4,096",'), "3:6: tokens: expected a positive whole number"),
        (german().replace(";16;", ";4.000;"), "3:6: tokens: expected a positive whole number"),
        (CLEAN.replace("1080.25", '"1,080"'), "2:9: fallback_us: '1,080' could be thousands or a fraction"),
        (CLEAN.replace("79.10", "79,10"), "2:12: this cell has no heading"),
        (CLEAN.replace(",16,", ",4,"), "3:6: tokens: line 2 has the same"),
        (CLEAN.replace("sm_90", "sm_1"), "2:4: target: it must be one of"),
        (CLEAN.replace("topk=8", "topk"), "2:5: shape: expected name=value, got 'topk'"),
        (CLEAN.replace("topk=8", "k=8"), "2:5: shape: a shape of flydsl::fused_moe has the fields"),
        (CLEAN.replace("fused_moe", "moe"), "2:2: operator: there is no 'flydsl::moe'"),
        (CLEAN.replace("s3w8", "s9w8"), "2:7: variants: gate_up=n128k128s9w8: there is no such variant"),
        (CLEAN.replace("sort=8", "sort=none"), "2:7: variants: gate_up=n128k128s3w8: it needs the routes sorted"),
        (CLEAN.replace(" reduction=ordered", ""), "2:7: variants: the stages are sort, gate_up, down, reduction"),
        (CLEAN.replace("mine", "MiniMax_M2.5"), "2:11: tag: minimax_m2.5 lacks the token counts 8, 16, 24"),
    ],
    ids=range(19),
)
def test_an_error_has_its_line_column_and_cause(tmp_path, capsys, content, message):
    assert cli.main(["tables", "check", str(saved(tmp_path, content))]) == 1
    assert message in capsys.readouterr().err


def test_check_lists_the_valid_rows_beside_the_errors(tmp_path, capsys):
    path = str(saved(tmp_path, CLEAN.replace(",16,", ",many,")))
    assert cli.main(["tables", "check", path, "--tokens", "4,32"]) == 1
    out, err = capsys.readouterr()
    assert f"tokens=4 {SHAPE} | {VARIANTS} | 79.1 µs" in out and out.endswith("1 valid row, 2 errors\n")
    assert "mine lacks the token counts 32" in err


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="over the limit of 64 MB"):
        tables.read_table(tmp_path / "huge.csv")


@settings(max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 20), st.text(max_size=8) | st.text(',;"\r\n=.-0', max_size=8))
def test_any_damage_gives_rows_or_a_clear_error(tmp_path_factory, start, length, junk):
    path = saved(tmp_path_factory.getbasetemp(), CLEAN[:start] + junk + CLEAN[start + length :])
    try:
        rows, problems = checks.check_table(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}:")
    else:
        assert rows or problems


@pytest.mark.parametrize("tag", ["=SUM(A1)", "+1", "-x", "@a", "007", "1-2", "TRUE", "Mar-1", "'quoted", "\t=1"])
def test_a_tag_that_is_written_stays_text(tmp_path, tag):
    path = saved(tmp_path, CLEAN)
    tables.write_row(path, dataclasses.replace(tables.read_table(path)[0], tag=tag))
    assert list(csv.reader(path.open()))[1][-1] == f"'{tag}" and tables.read_table(path)[0].tag == tag


def test_writing_a_row_keeps_the_rest_of_the_owners_file(tmp_path):
    lines = german().splitlines()
    path = saved(tmp_path, "\n".join(["\ufeffMy title", f"{lines[0]};Notes", f"{lines[1]};grün", f"{lines[2]};blau"]))
    first, second = tables.read_table(path)
    changed = dataclasses.replace(first, us=70.5)
    added = dataclasses.replace(first, device="Other")
    tables.write_row(path, changed)
    tables.write_row(path, added)
    assert tables.read_table(path) == [changed, second, added]
    assert path.read_text().startswith("\ufeffMy title\n") and ";70,50;" in path.read_text()
    assert "mine;grün" in path.read_text() and "'007;blau" in path.read_text()
