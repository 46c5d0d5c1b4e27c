"""Generation loops as they are written for ONNX Runtime. `api` is that module, or onnxkiln."""

import sys
from pathlib import Path

import numpy as np

CAPACITY = 4096


def _pasts(session):
    return [port for port in session.get_inputs() if port.name.startswith("past_key_values")]


def _present(past):
    return past.replace("past_key_values", "present")


class SharedCache:
    """One buffer for each layer's keys, and one for its values, bound as past and as present."""

    def __init__(self, api, session, head_size=64):
        self.session, self.binding, self.length = session, session.io_binding(), 0
        self.binding.bind_output("logits")
        self.caches = []
        for port in _pasts(session):
            zeros = np.zeros((1, port.shape[1], CAPACITY, head_size), np.float32)
            self.caches.append(api.OrtValue.ortvalue_from_numpy(zeros))
            self.binding.bind_ortvalue_input(port.name, self.caches[-1])
            self.binding.bind_ortvalue_output(_present(port.name), self.caches[-1])

    def reset(self):
        self.length = 0

    def read(self, tokens):
        """Gives the next token's logits."""
        self.length += len(tokens)
        ids, mask = np.array([tokens]), np.ones((1, self.length), np.int64)
        self.binding.bind_cpu_input("input_ids", ids)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()[0, -1].copy()


class GrowingCache:
    """Each run's presents are fed to the next as its pasts."""

    def __init__(self, api, session):
        self.session, self.ports = session, _pasts(session)
        self.names = [port.name for port in self.ports]
        self.reset()

    def reset(self):
        self.caches = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in self.ports]

    def read(self, tokens):
        start = self.caches[0].shape[2]
        feed = dict(zip(self.names, self.caches))
        feed["input_ids"] = np.array([tokens])
        feed["attention_mask"] = np.ones((1, start + len(tokens)), np.int64)
        feed["position_ids"] = np.arange(start, start + len(tokens))[None]
        logits, *self.caches = self.session.run(None, feed)
        return logits[0, -1].copy()


class LlamaCpp:
    """With its defaults: a float16 cache, and logits for the last position alone."""

    def __init__(self, folder: Path, threads):
        sys.path.insert(0, str(folder))
        import llama_cpp

        self.library = llama_cpp
        options = {"n_ctx": CAPACITY, "n_threads": threads, "n_threads_batch": threads}
        self.model = llama_cpp.Llama(
            str(folder / "smollm2.gguf"), flash_attn=True, verbose=False, **options
        )

    def reset(self):
        self.model.reset()

    def read(self, tokens):
        self.model.eval(list(map(int, tokens)))
        logits = self.library.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).copy()


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def beam_search(encoder, decoder, source, opening, beams, steps):
    """The best sequence of a fixed length, from Optimum's encoder and merged decoder."""
    (hidden,) = encoder.run(None, source)
    feed = {"encoder_hidden_states": hidden, "use_cache_branch": np.array([False])}
    if "attention_mask" in source:
        feed["encoder_attention_mask"] = source["attention_mask"]
    ports = _pasts(decoder)
    feed |= {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in ports}
    wanted = ["logits", *(_present(port.name) for port in ports)]
    sequences, scores = np.array([opening]), np.zeros(1, np.float32)
    feed["input_ids"] = sequences
    for step in range(steps):
        logits, *presents = decoder.run(wanted, feed)
        parents, tokens, scores = _best(logits[:, -1], scores, beams)
        sequences = np.column_stack([sequences[parents], tokens])
        caches = {port.name: present for port, present in zip(ports, presents)}
        if step == 0:  # The encoder's side is computed once, and repeated for each beam.
            feed = {name: x[parents] for name, x in (feed | caches).items()}
            feed["use_cache_branch"] = np.array([True])
        else:
            feed |= {k: x[parents] if beams > 1 else x for k, x in caches.items() if "decoder" in k}
        feed["input_ids"] = tokens[:, None]
    return sequences[0]


def _best(logits, scores, beams):
    """The parent, token and score of each beam that goes on."""
    if beams == 1:
        return np.zeros(1, int), logits.argmax(-1), scores
    totals = log_softmax(logits) + scores[:, None]
    chosen = []
    for _ in range(beams):
        best = np.unravel_index(totals.argmax(), totals.shape)
        chosen.append((*best, totals[best]))
        totals[best] = -np.inf
    return map(np.array, zip(*chosen))
