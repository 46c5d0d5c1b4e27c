from onnxkiln.cli import main

main()
