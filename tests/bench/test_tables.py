import write_tables


def test_the_marked_tables_are_those_of_the_figures():
    page = (write_tables.DOCS / "results.md").read_text(encoding="utf-8")
    emptied = write_tables.MARKED.sub(r"\1\3", page)
    assert emptied != page
    assert write_tables.with_tables(emptied) == page, "run python bench/write_tables.py"
