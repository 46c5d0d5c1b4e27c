"""Rules that change the scores of the next token, given the tokens so far."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...indices import ramp

_BANNED = float(np.finfo(np.float32).min)
_LATEST_FIRST_TIMESTAMP = 50


def _marked(scores: Value, tokens: Value, where: Value) -> Value:
    """For each row, which of the vocabulary are among its `tokens` that `where` picks."""
    flags = ops.expand(where, tokens.shape)
    return ops.put_along_axis(ops.full(scores.shape, False, BOOL), flags, tokens, 1, "max")


def _repeating(scores: Value, tokens: Value, size: int) -> Value:
    """The tokens that would complete a run of `size` a second time."""
    padded = ops.pad_axis(tokens, 1, size, 0, -1)
    runs = ops.window(padded, 1, size)
    last = ops.narrow(ops.narrow(runs, 1, runs.shape[1] - 1, 1), 2, 1, size - 1)
    runs = ops.narrow(runs, 1, 1, tokens.shape[1])
    alike = ops.equal(ops.narrow(runs, 2, 0, size - 1), last)
    is_whole = ramp(tokens.shape[1]) >= size - 1
    return _marked(scores, tokens, ops.collapse(alike, "min", [2]) & is_whole)


@dataclass(frozen=True)
class Timestamps:
    """Whisper's timestamps come in pairs, never go back, and win if likelier together."""

    beginning: int
    end_of_text: int
    never: tuple[int, ...]
    only_first: tuple[int, ...]

    def __call__(self, scores: Value, tokens: Value) -> Value:
        length, word = ops.from_size(tokens.shape[1]), ramp(scores.shape[1]).astype(I32)
        is_stamp, place = tokens >= self.beginning, ramp(tokens.shape[1])
        is_opening = ops.reduce(ops.where(is_stamp, place + 1, length), "min", [1]) >= length
        latest_place = ops.reduce(ops.where(is_stamp, place, -1), "max", [1])
        follows_stamp = ops.equal(latest_place, length - 1)
        follows_two = is_opening | ops.reduce(is_stamp & ops.equal(place, length - 2), "max", [1])
        is_closing = follows_stamp & ~follows_two
        latest = ops.take_along_axis(tokens, ops.maximum(latest_place, 0), 1)
        earliest = ops.where(latest_place < 0, 0, latest + (~is_closing).astype(I32))
        stamps = word >= self.beginning

        def among(ids: tuple[int, ...]) -> Value:
            return ops.reduce(ops.equal(ops.constant([[k] for k in ids], I32), word), "max", [0])

        banned = among(self.never) | (among(self.only_first) & ~is_opening)
        banned |= stamps & ((follows_stamp & follows_two) | (word < earliest))
        banned |= is_closing & (word < self.end_of_text)
        banned |= is_opening & (word > self.beginning + _LATEST_FIRST_TIMESTAMP)
        scores = ops.where(banned, _BANNED, scores)
        timed = ops.where(stamps, scores, -np.inf)
        peak = ops.reduce(timed, "max", [1])
        together = peak + ops.log(ops.reduce(ops.exp(timed - peak), "add", [1]))
        best_word = ops.reduce(ops.where(stamps, -np.inf, scores), "max", [1])
        return ops.where(~stamps & (together > best_word), _BANNED, scores)


@dataclass(frozen=True)
class Scoring:
    end: int
    prompt_length: Size
    vocabulary: int  # Negative if it is all that the model scores.
    no_repeat_size: int
    min_length: Value | None
    repetition_penalty: Value | None
    vocabulary_mask: Value | None
    first_mask: Value | None  # With a row for each beam.
    temperature: Value | None = None

    def known(self, logits: Value) -> Value:
        if self.vocabulary < 0:
            return logits
        message = "vocab_size is {0}, but the model scores {1}"
        fits = sizes.less_equal(self.vocabulary, logits.shape[1])
        control.check(fits, message, self.vocabulary, logits.shape[1])
        return ops.narrow(logits, 1, 0, self.vocabulary)

    def __call__(self, scores: Value, tokens: Value) -> Value:
        length = tokens.shape[1]
        if self.repetition_penalty:
            penalty = ops.reshape(self.repetition_penalty, ())
            lowered = ops.where(scores < 0, scores * penalty, scores / penalty)
            scores = ops.where(_marked(scores, tokens, ops.constant(True, BOOL)), lowered, scores)
        bans = [_repeating(scores, tokens, self.no_repeat_size)] if self.no_repeat_size > 0 else []
        if self.vocabulary_mask:
            bans.append(ops.equal(self.vocabulary_mask, 0))
        if self.first_mask and length == self.prompt_length:
            bans.append(ops.equal(self.first_mask, 0))
        if self.min_length:
            too_short = ops.from_size(length, I32) < ops.reshape(self.min_length, ())
            bans.append(ops.equal(ramp(scores.shape[1]), self.end) & too_short)
        for banned in bans:
            scores = ops.where(banned, _BANNED, scores)
        return scores / ops.reshape(self.temperature, ()) if self.temperature else scores
