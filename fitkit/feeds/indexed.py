"""Data whose rows have numbers: arrays, and rows that are read one by one."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fitkit.data.arrays import checksum_of
from fitkit.data.batch import Rows, describe
from fitkit.data.batching import Batching, shuffled_order
from fitkit.data.dataset import Dataset, SourceDataset
from fitkit.data.encoder import Encoder
from fitkit.errors import DataError
from fitkit.feeds.base import Feed, HostBatch, IndexFeed, Layout, Origin, layouts_of
from fitkit.feeds.resident import Resident, can_stay_on, gather, specs_for
from fitkit.feeds.source import SAME_DATA, BatchSpec, Check, Source, checksums, described
from fitkit.parallel.devices import Devices

_ROWS_IN_A_SAMPLE = 16


class _Indexed(Source):
    def again(self) -> Source:
        other = copy.copy(self)
        other._cut(self._count, replace(self._spec, accumulate=1, seed=0))
        return other

    def _cut(self, count: int, spec: BatchSpec) -> None:
        self._count, self._seed, self._spec = count, spec.seed, spec
        plain = Batching.of(count, spec.batch_size, drop_last=spec.drop_last)
        self.batch_size, self.batches, self.one_batch = plain.size, plain.steps, specs_for(self.rows, plain.size)
        self._batching = plain.grouped(spec.accumulate)
        self.row_count, self.steps = self._batching.rows, spec.steps_for(plain.steps)
        self.layouts = layouts_of(self.rows, self._batching)

    def _order(self, epoch: int) -> np.ndarray | None:
        return None if self._seed is None else shuffled_order(self._count, self._seed, epoch)

    def _read(self, indices: np.ndarray) -> Rows:
        raise NotImplementedError

    def _arrivals(self, epoch: int, done: int, _: Any) -> Iterator[HostBatch]:
        order = self._order(epoch)
        for number in range(done, self._batching.steps):
            indices = self._batching.indices(order, number, 1)[0]
            share = self._read_share(indices)
            layout = Layout.of(share, number >= self._batching.full).with_rows(len(indices))
            yield HostBatch(share, layout, functools.partial(Origin.of, indices))

    def _read_share(self, indices: np.ndarray) -> Rows:
        """No row is read twice for the sake of padding."""
        places = self.devices.own_rows(len(indices))
        real = places[places < len(indices)]
        share = self._read(indices[real] if len(real) else indices[-1:])
        filled = np.arange(len(places))
        return share if len(real) == len(places) else jax.tree.map(lambda a: np.take(a, filled, 0, mode="clip"), share)


class Arrays(_Indexed):
    is_whole = True

    def __init__(self, encoder: Encoder, devices: Devices, name: str, data: Dataset, spec: BatchSpec) -> None:
        super().__init__(encoder, devices, name, data, data)
        if self.rows.weights is not None and not self.rows.weights.max() >= np.finfo(self.rows.weights.dtype).tiny:
            raise DataError(f"The {describe(name, 'weights')} are all 0. At least one row must count.")
        self._cut(len(data), spec)
        self.resident = Resident(self.rows, devices) if can_stay_on(devices, self.rows) else None

    def _read(self, indices: np.ndarray) -> Rows:
        return gather(self.rows, indices)

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        if self.resident:
            return IndexFeed(self.rows, self.resident, self._batching, self._order(epoch), done)
        return self._feed(functools.partial(self._arrivals, epoch, done))


class ByIndex(_Indexed):
    def __init__(self, encoder: Encoder, devices: Devices, name: str, data: SourceDataset, spec: BatchSpec) -> None:
        self._sampled = np.unique(np.linspace(0, len(data) - 1, _ROWS_IN_A_SAMPLE).astype(int))
        super().__init__(encoder, devices, name, data, data.read(self._sampled))
        self._data, self.allow_nan = data, data.allow_nan
        self._cut(len(data), spec)

    def _read(self, indices: np.ndarray) -> Rows:
        return self.encoder.rows(self.name, self._data.read(indices))

    def open(self, epoch: int, done: int, check: Check) -> Feed:
        return self._feed(functools.partial(self._arrivals, epoch, done), check)

    def sample(self) -> int:
        return checksum_of(self.rows)

    def sample_again(self) -> int:
        return checksum_of(self._read(self._sampled))

    def require_same_everywhere(self) -> None:
        """Of the sample, the arrays that each process can read twice alike. The others are random on purpose."""
        super().require_same_everywhere()
        team, sample = self.devices.team, checksums(self.name, self.rows)
        if any(other != sample for other in team.share("a sample of rows", sample)):
            again = checksums(self.name, self._read(self._sampled))
            steady = [name for name in sample if not team.any(name, sample[name] != again[name])]
            team.require_same("a sample of their data", {name: sample[name] for name in steady}, SAME_DATA)

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """Its values may be random, as with augmentation, so only the choice of rows and their shapes count."""
        return {f"{self.name} data": f"{described(self._data.row_numbers)}, in batches of {self.layouts[0].leaves}"}
