"""How many samples each class has in each split."""

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.support.tables import table

MOST_ROWS = 20


def class_table(dataset: Dataset) -> str:
    """Empty if the data names no classes. Of very many, it lists the largest and the smallest."""
    names = dataset.classes
    if names is None or dataset.train.y.ndim > 2:
        return ""
    every = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    splits = {title: split for title, split in every.items() if split is not None}
    counts = np.column_stack([_count(split, len(names)) for split in splits.values()])

    rows = list(zip(names, counts, strict=True))
    if len(rows) > MOST_ROWS:
        rows.sort(key=lambda row: -row[1][0])
        middle = slice(MOST_ROWS // 2, 1 - MOST_ROWS // 2)
        hidden = [numbers for _, numbers in rows[middle]]
        rows[middle] = [(f"({len(hidden):,} more)", np.sum(hidden, axis=0))]
    rows.append(("(all)", np.array([len(split.y) for split in splits.values()])))
    cells = [[name, *(f"{number:,}" for number in numbers)] for name, numbers in rows]
    return table(["class", *splits], cells)


def _count(split: Split, classes: int) -> np.ndarray:
    """Labels may stand in a column. Rows of several values say yes or no to each class."""
    y = split.y.reshape(len(split.y), -1)
    return (
        np.bincount(y[:, 0].astype(int), minlength=classes) if y.shape[1] == 1 else (y > 0.5).sum(0)
    )
