"""Strings get the same codes on both sides of the size at which they are hashed."""

import numpy as np
import polars as pl
import pytest

from betahat.io.text_codes import factorize_text


def build_strings(row_count, label_count, has_nulls):
    numbers = np.random.default_rng(0).integers(0, label_count, row_count)
    return [None if has_nulls and number % 7 == 3 else "é" * (number % 20) + str(number) for number in numbers]


def assert_first_appearance_order(strings):
    expected_labels = list(dict.fromkeys(string for string in strings if string is not None))
    code_by_label = {label: code for code, label in enumerate(expected_labels)}
    codes, labels = factorize_text(pl.Series(strings, dtype=pl.String))
    assert labels.to_list() == expected_labels
    assert codes.to_list() == [code_by_label.get(string) for string in strings]


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize(("row_count", "label_count"), [(300, 5), (3_000, 900), (50_000, 5), (50_000, 20_000)])
def test_codes_follow_first_appearance(row_count, label_count, has_nulls):
    assert_first_appearance_order(build_strings(row_count, label_count, has_nulls))


@pytest.mark.parametrize("row_count", [0, 300, 3_000, 50_000])
def test_only_nulls(row_count):
    assert_first_appearance_order([None] * row_count)


def test_hash_collisions_do_not_merge_strings(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda series: series.str.len_bytes().cast(pl.UInt64))
    assert_first_appearance_order(build_strings(50_000, 100, has_nulls=False))
