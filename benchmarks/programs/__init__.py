"""Published programs that import onnxruntime. Nothing in them knows of onnxkiln.

Each is a function that loads a program, and gives the function that does its work once.
"""

TEXTS = ["A kiln turns clay into something that lasts.", "Compile once, and run it anywhere."]
