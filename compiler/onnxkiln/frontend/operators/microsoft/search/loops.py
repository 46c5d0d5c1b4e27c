"""The searches. Each chooses its first tokens, and then decodes and chooses in a loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ....control.subgraph import Subgraph
from ....registry import Site, Static, converts
from ...indices import ramp, single
from ...tensors.reductions import arg_extreme
from .. import DOMAIN
from .decoders import Decoder, DecoderOnly, EncoderDecoder, repeated
from .scoring import Scoring, Timestamps

_GPT, _T5, _WHISPER = range(3)
_DUPLICATE_BEAM = -1e9  # All beams start alike, so only the first may be extended.


def _all(flags: Value) -> Size:
    return single(ops.to_sizes(ops.reduce(flags, "min", range(flags.rank))))


def _steps(max_length: Static, tokens: Value) -> Size:
    longest, length = single(max_length), tokens.shape[1]
    message = "max_length is {0}, and must exceed the prompt's {1}"
    control.check(sizes.less(length, longest), message, longest, length)
    return ops.name_size(longest - length)


@converts("GreedySearch", domain=DOMAIN)
def greedy_search(
    ids: Value,
    max_length: Static,
    min_length: Value | None,
    repetition_penalty: Value | None,
    vocabulary_mask: Value | None,
    first_mask: Value | None,
    mask: Value | None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    encoder: Subgraph | None = None,
    model_type: int = _GPT,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> Value:
    if model_type != _GPT:
        raise Unsupported("only a model_type of 0 is supported")
    steps = _steps(max_length, ids)
    model = DecoderOnly(decoder, init_decoder or decoder, ids, mask, pad_token_id, 1)
    limits = min_length, repetition_penalty, vocabulary_mask, first_mask
    scoring = Scoring(eos_token_id, ids.shape[1], vocab_size, no_repeat_ngram_size, *limits)

    def chosen(logits: Value, tokens: Value, ended: Value) -> tuple[Value, Value]:
        best = arg_extreme("max", scoring(scoring.known(logits), tokens), axis=1).astype(I32)
        ended |= ops.equal(best, eos_token_id)
        return ops.concat([tokens, ops.where(ended, pad_token_id, best)], 1), ended

    def step(_: Size, tokens: Value, ended: Value, *caches: Value) -> control.Iteration:
        logits, presents = model.step(tokens, caches)
        tokens, ended = chosen(logits, tokens, ended)
        return control.Iteration([tokens, ended, *presents], proceed=1 - _all(ended))

    tokens, ended = chosen(model.first.logits, ids, ops.full((ids.shape[0], 1), False, BOOL))
    trips = (steps - 1) * (1 - _all(ended))
    tokens = control.loop(trips, [tokens, ended, *model.first.caches], step)[0]
    return ops.pad_to(tokens, 1, ids.shape[1] + steps, pad_token_id)


class _Beams(NamedTuple):
    tokens: Value  # [rows, length]
    totals: Value  # [batch, beams], the sums of log-probabilities.
    origins: Value  # [rows], the row that each one continues.
    finished: Value  # [batch, beams, max_length], the best first.
    finished_scores: Value  # [batch, beams], with -inf where there is none yet.
    done: Value  # [batch, 1]


@dataclass(frozen=True)
class _BeamSearch:
    score: Callable[[Value, Value], Value]
    length_penalty: Value
    end: int
    pad: int
    early_stopping: int

    def _penalised(self, totals: Value, length: Size) -> Value:
        return totals / ops.apply("pow", ops.from_size(length, F32), self.length_penalty)

    def finish(self, beams: _Beams, tokens: Value, totals: Value, wanted: Value) -> _Beams:
        """Keeps the best of the finished sequences and of these, [batch, beams, length]."""
        (batch, width, longest), length = beams.finished.shape, tokens.shape[2]
        scores = ops.where(wanted & ~beams.done, self._penalised(totals, length), -math.inf)
        scores = ops.concat([beams.finished_scores, scores], 1)
        sequences = ops.concat([beams.finished, ops.pad_to(tokens, 2, longest, self.pad)], 1)
        best = ramp(batch, 0, 2), ops.sort(scores, width, descending=True)
        return beams._replace(
            finished=ops.gather(sequences, *best), finished_scores=ops.gather(scores, *best)
        )

    def extend(self, beams: _Beams, logits: Value) -> tuple[_Beams, Value]:
        """The next beams, and the totals of all candidates."""
        (batch, width), length = beams.totals.shape, beams.tokens.shape[1]
        scores = self.score(logits, beams.tokens)
        words = scores.shape[1]
        candidates = ops.reshape(scores, (batch, width, words)) + ops.unsqueeze(beams.totals, [2])
        flat = ops.reshape(candidates, (batch, width * words))
        # A beam ends in one way only, so at least half of these go on.
        best = ops.sort(flat, 2 * width, descending=True)
        totals, word = (
            ops.take_along_axis(flat, best, 1),
            ops.apply("rem", best, ops.from_size(words)),
        )
        row = best / ops.from_size(words) + ramp(batch, 0, 2) * ops.from_size(width)
        ends = ops.equal(word, self.end)

        top_row, top_totals, top_ends = (ops.narrow(x, 1, 0, width) for x in (row, totals, ends))
        after = self.finish(beams, ops.gather(beams.tokens, top_row), top_totals, top_ends)
        worst = ops.narrow(after.finished_scores, 1, width - 1, 1)
        done = worst > -math.inf
        if not self.early_stopping:
            done &= worst >= self._penalised(ops.narrow(totals, 1, 0, 1), length)

        going = ops.sort(ends.astype(I32), width)
        totals, word, row = (
            ops.where(beams.done, idle, ops.take_along_axis(x, going, 1))
            for x, idle in ((totals, 0), (word, self.pad), (row, 0))
        )
        origins, word = ops.reshape(row, [batch * width]), ops.reshape(word, (batch * width, 1))
        tokens = ops.concat([ops.gather(beams.tokens, origins), word.astype(I32)], 1)
        after = after._replace(
            tokens=tokens, totals=totals, origins=origins, done=beams.done | done
        )
        return after, candidates

    def run(self, model: Decoder, width: Size, steps: Size, keep: bool) -> tuple[Value, ...]:
        """The best sequences, their scores, and with `keep` every step's candidates."""
        (batch, length), axis = model.tokens.shape, model.batch_axis
        totals = ops.where(ramp(width) > 0, ops.constant(_DUPLICATE_BEAM, F32), 0)
        start = _Beams(
            repeated(model.tokens, width),
            ops.expand(totals, (batch, width)),
            ramp(batch * width),
            ops.full((batch, width, length + steps), self.pad, I32),
            ops.full((batch, width), -math.inf, F32),
            ops.full((batch, 1), False, BOOL),
        )
        count = len(start)

        def step(_: Size, *carried: Value) -> control.Iteration:
            beams = _Beams(*carried[:count])
            caches = [ops.gather(x, beams.origins, axis=axis) for x in carried[count:]]
            logits, presents = model.step(beams.tokens, caches)
            beams, candidates = self.extend(beams, logits)
            return control.Iteration([*beams, *presents], [candidates] * keep, 1 - _all(beams.done))

        first, candidates = self.extend(start, repeated(model.first.logits, width))
        caches = [repeated(x, width, axis) for x in model.first.caches]
        results = control.loop((steps - 1) * (1 - _all(first.done)), [*first, *caches], step)
        last = _Beams(*results[:count])
        tokens = ops.reshape(last.tokens, (batch, width, last.tokens.shape[1]))
        last = self.finish(last, tokens, last.totals, ops.constant(True, BOOL))
        if not keep:
            return last.finished, last.finished_scores
        history = ops.concat([ops.unsqueeze(candidates, [0]), results[-1]], 0)
        return last.finished, last.finished_scores, ops.pad_to(history, 0, steps)


def _unpadded(ids: Value, pad: int) -> Value:
    """Only padding at the start counts as such."""
    return ops.cumulate((~ops.equal(ids, pad)).astype(I32), "max", 1)


def _timestamps(end: int, ids: dict[str, int]) -> Timestamps:
    def named(*names: str) -> tuple[int, ...]:
        return tuple(ids.get(f"{name}_token_id", -1) for name in names)

    never = named("no_timestamps", "start_of_lm")
    only_first = named("decoder_start", "translate", "transcribe")
    return Timestamps(named("beginning_timestamp")[0], end, never, only_first)


@converts("BeamSearch", "WhisperBeamSearch", domain=DOMAIN)
def beam_search(
    source: Value,
    max_length: Static,
    min_length: Value | None,
    beams: Static,
    returned: Static,
    length_penalty: Value | None,
    repetition_penalty: Value | None,
    vocabulary_mask: Value | None,
    first_mask: Value | None,
    mask: Value | None,
    decoder_ids: Value | None,
    logits_processor: Value | None,
    cross_qk_layer_head: Value | None,
    extra_decoding_ids: Value | None,
    temperature: Value | None,
    *,
    node: Site,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    encoder: Subgraph | None = None,
    model_type: int | None = None,
    early_stopping: int = 0,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    decoder_output_cross_qk: int = 0,
    **token_ids: int,
) -> tuple[Value, ...]:
    if decoder_output_cross_qk or extra_decoding_ids or node.wants(3) or node.wants(4):
        raise Unsupported("cross_qk, non_speech_probs and extra_decoding_ids are not supported")
    kind = (
        (_GPT if node.op_type == "BeamSearch" else _WHISPER) if model_type is None else model_type
    )
    require(kind == _GPT or (kind in (_T5, _WHISPER) and encoder), "model_type needs an encoder")
    width, count = (ops.name_size(single(x)) for x in (beams, returned))
    fits = sizes.all_of([sizes.less(0, count), sizes.less_equal(count, width)])
    control.check(fits, "cannot return {0} sequences from {1} beams", count, width)
    model: Decoder
    if kind == _GPT or not encoder:
        model = DecoderOnly(decoder, init_decoder or decoder, source, mask, pad_token_id, width)
    else:
        start = token_ids.get("decoder_start_token_id", -1)
        prompt = decoder_ids if kind == _WHISPER else None
        require(prompt or start >= 0, "it needs a decoder_start_token_id")
        encoded = (
            [source] if kind == _WHISPER else [source, mask or _unpadded(source, pad_token_id)]
        )
        prompt = prompt or ops.full((source.shape[0], 1), start, I32)
        model = EncoderDecoder(decoder, encoder, encoded, prompt, width)
    limits = (
        min_length,
        repetition_penalty,
        vocabulary_mask,
        first_mask and repeated(first_mask, width),
    )
    scoring = Scoring(
        eos_token_id, model.tokens.shape[1], vocab_size, no_repeat_ngram_size, *limits, temperature
    )

    def score(logits: Value, tokens: Value) -> Value:
        scores = scoring(composites.log_softmax(scoring.known(logits), axis=1), tokens)
        if kind != _WHISPER or not logits_processor:
            return scores
        timed = _timestamps(eos_token_id, token_ids)(scores, tokens)
        return ops.where(ops.equal(ops.reshape(logits_processor, ()), 1), timed, scores)

    penalty = ops.reshape(length_penalty, ()) if length_penalty else ops.constant(1, F32)
    search = _BeamSearch(score, penalty, eos_token_id, pad_token_id, early_stopping)
    best, scores, *history = search.run(
        model, width, _steps(max_length, model.tokens), node.wants(2)
    )
    return ops.narrow(best, 1, 0, count), ops.narrow(scores, 1, 0, count), *history
