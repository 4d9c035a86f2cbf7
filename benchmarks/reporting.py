"""Formatting of benchmark results."""


def format_markdown_table(table):
    """Return a DataFrame of strings as a Markdown table, with its index as the first column."""
    rows = [["", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
