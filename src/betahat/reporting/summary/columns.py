"""Fixed-width text columns, for the layouts of other programs."""

from collections.abc import Sequence

from betahat.display.text import measure_terminal_width, pad_text


def align_text_columns(
    rows: Sequence[Sequence[str]], min_widths: Sequence[int] = (), *, has_row_labels: bool = True
) -> list[str]:
    """Return one line for each row, with the columns right-aligned and separated by one space.

    Args:
        rows: The text of each cell. All rows have the same length.
        min_widths: The minimum width of each column, or empty for no minimum.
        has_row_labels: Whether the first column is left-aligned.
    """
    padded_columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        min_width = min_widths[index] if min_widths else 0
        width = max(min_width, *map(measure_terminal_width, column))
        is_label_column = has_row_labels and index == 0
        padded_columns.append([pad_text(text, width, "left" if is_label_column else "right") for text in column])
    return [" ".join(row) for row in zip(*padded_columns, strict=True)]
