"""Random numbers for a batch of chains, such that no chain's depend on its neighbours."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pacgibbs.support.randomness import stream


def on_device(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """`generator` itself on a CPU. For a GPU, one seeded from it, so that no draw is uploaded."""
    if device.type == generator.device.type:
        return generator
    return stream(int(torch.randint(2**62, (), generator=generator)), device=device)


class OwnStreams:
    """Random numbers for a batch of chains, each from a generator of its own."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.generators = generators

    def orders(self, count: int) -> Tensor:
        return torch.stack(
            [torch.randperm(count, generator=g, device=g.device) for g in self.generators]
        )

    def integers(self, limit: int, count: int) -> Tensor:
        return torch.stack(
            [torch.randint(limit, (count,), generator=g, device=g.device) for g in self.generators]
        )

    def normals(self, like: Tensor, wanted: Sequence[bool]) -> Iterator[Tensor]:
        """Endless noise in the shape of `like`, which is 0 in the rows that want none."""
        noise = torch.zeros_like(like)
        rows = [(noise[i], g) for i, g in enumerate(self.generators) if wanted[i]]
        while True:
            for row, generator in rows:
                row.normal_(generator=generator)
            yield noise


class CountedStreams:
    """The same for all the chains in a few operations, as a GPU needs.

    Number i of a chain is a hash of its key and of i (SplitMix64's), so neighbours change nothing.
    """

    _AHEAD = 8  # steps' worth of numbers made at once

    def __init__(self, keys: Tensor) -> None:
        self._keys, self._used = keys[:, None], 0
        self._integers: dict[tuple[int, int], list[Tensor]] = {}

    def orders(self, count: int) -> Tensor:
        return self._bits(count).argsort(1)

    def integers(self, limit: int, count: int) -> Tensor:
        if not self._integers.get((limit, count)):
            drawn = self._bits(self._AHEAD * count).remainder(limit)
            self._integers[limit, count] = list(drawn.split(count, 1))
        return self._integers[limit, count].pop()

    def normals(self, like: Tensor, wanted: Sequence[bool]) -> Iterator[Tensor]:
        """A row that wants none multiplies its noise by 0 anyway."""
        size, zero = like.shape[1], torch.zeros_like(like)
        hashes = self._AHEAD // 2 * size  # each gives two numbers, since hashing is the main cost
        while True:
            if not any(wanted):
                self._used += hashes
                yield from [zero] * self._AHEAD
                continue
            # A half's top 24 bits, as an odd multiple of 2^-24 in (−1, 1): exact in float32.
            uniform = (self._bits(hashes).view(torch.int32) >> 7).bitwise_or_(1).to(like.dtype)
            yield from uniform.mul_(2**-24).erfinv_().mul_(2**0.5).split(size, 1)

    def _bits(self, count: int) -> Tensor:
        counter = torch.arange(self._used, self._used + count, device=self._keys.device)
        self._used += count
        bits = self._keys + counter * _signed(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            _xor_shift(bits, shift).mul_(_signed(multiplier))
        return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    """In place. The mask takes off the sign bits that torch's shift brings in."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))


def _signed(value: int) -> int:
    return value - 2**64 * (value >= 2**63)
