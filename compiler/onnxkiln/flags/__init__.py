"""The flags of the commands. $ONNXKILN_OPTIONS holds them too."""
