"""Models whose results compilers tend to get wrong, against values worked out in NumPy.

A case is a function that gives a model, its feeds and the expected outputs. Each module lists its
own in `CASES`.
"""
