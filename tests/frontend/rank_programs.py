"""Random programs in which ranks and the lengths of sequences depend on the run.

Every size is 1 or 2, so that any two tensors broadcast, and no sequence is read while empty.
"""

import itertools
import random

import numpy as np

from .model_runs import normal, parse

_CONSTANTS = {"zero": [0], "one": [1], "minus": [-1], "yes": True, "two": 2, "first": 0, "last": -1}


class _Writer:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count()

    def name(self):
        return f"v{next(self.numbers)}"

    def steps(self, count, tensors, sequences, counters, depth):
        """The text of some nodes. The lists of names gain their results."""
        lines = []

        def node(text, into=None):
            lines.append(f"{(name := self.name())} = {text}")
            if into is not None:
                into.append(name)
            return name

        def both(text):
            tensors.append(self.name())
            sequences.append(self.name())
            lines.append(f"{tensors[-1]}, {sequences[-1]} = {text}")

        def recent(names):
            return self.rng.choice(names[-3:] if self.rng.random() < 0.7 else names)

        def inner(more_tensors=(), more_sequences=(), more_counters=()):
            own = [*tensors, *more_tensors], [*sequences, *more_sequences]
            text = self.steps(self.rng.randint(1, 4), *own, [*counters, *more_counters], depth - 1)
            names = self.name(), self.name()
            copies = [f"{name} = Identity({pool[-1]})" for name, pool in zip(names, own)]
            return "\n".join([text, *copies]), f"float[] {names[0]}, seq(float[]) {names[1]}"

        def place(sequence):
            length = node(f"SequenceLength({sequence})")
            anywhere = node(f"Mod({recent(counters)}, {length})")
            return self.rng.choice(["first", "last", anywhere])

        for _ in range(count):
            x, y, sequence = recent(tensors), recent(tensors), recent(sequences)
            match self.rng.randrange(13 if depth else 10):
                case 0:
                    node(f"Squeeze({x})", tensors)
                case 1:
                    raised, a, b = node(f"Unsqueeze({x}, minus)"), self.name(), self.name()
                    single = node(f"Equal({node(f'Shape<end = 1>({raised})')}, one)")
                    then = f"then_branch = t () => ({a}) {{ {a} = Squeeze({raised}, zero) }}"
                    otherwise = f"else_branch = e () => ({b}) {{ {b} = Neg({raised}) }}"
                    node(f"If({single}) <{then}, {otherwise}>", tensors)
                case 2:
                    node(f"{self.rng.choice(['Add', 'Sub', 'Max'])}({x}, {y})", tensors)
                case 3:
                    node(f"ReduceSum<keepdims = {self.rng.randrange(2)}>({x})", tensors)
                case 4:
                    node(f"Expand({x}, {node(f'Shape({y})')})", tensors)
                case 5:
                    node(f"Transpose({x})", tensors)
                case 6:
                    node(f"SequenceInsert({sequence}, {x})", sequences)
                case 7:
                    node(f"SequenceInsert({sequence}, {x}, {place(sequence)})", sequences)
                case 8:
                    node(f"SequenceAt({sequence}, {place(sequence)})", tensors)
                case 9:
                    longer = node(f"SequenceInsert({sequence}, {x})")
                    node(f"SequenceErase({longer}, {place(longer)})", sequences)
                case 10:
                    even = node(f"Equal({node(f'Mod({recent(counters)}, two)')}, first)")
                    sides = [f"g () => ({out}) {{ {text} }}" for text, out in (inner(), inner())]
                    both(f"If({even}) <then_branch = {sides[0]}, else_branch = {sides[1]}>")
                case _:
                    i, go, again, tensor, items = (self.name() for _ in range(5))
                    text, outputs = inner([tensor], [items], [i])
                    inputs = f"int64 {i}, bool {go}, float[] {tensor}, seq(float[]) {items}"
                    body = f"b ({inputs}) => (bool {again}, {outputs})"
                    body += f" {{ {text}\n{again} = Identity({go}) }}"
                    both(f"Loop({recent(counters)}, yes, {x}, {sequence}) <body = {body}>")
        return "\n".join(lines)


def draw(seed, depth=2):
    """A model and some feeds."""
    tensors, sequences = ["a", "b"], ["start"]
    nodes = _Writer(seed).steps(7, tensors, sequences, ["trips"], depth)
    model = parse(
        f"""g (float[n,m] a, float[k] b, int64 trips) => (y, z, items) {{
            start = SequenceConstruct(a)
            {nodes}
            y = Identity({tensors[-1]})
            z = Identity({tensors[-2]})
            items = Identity({sequences[-1]})
        }}""",
        **_CONSTANTS,
    )
    runs = [(1, 1, 1, 0), (1, 2, 2, 1), (2, 1, 1, 2), (2, 2, 2, 3)]
    return model, [
        {"a": normal(n, m), "b": normal(k), "trips": np.array(trips)} for n, m, k, trips in runs
    ]
