"""The C code that every artifact holds, and the linker that joins it to generated code."""
