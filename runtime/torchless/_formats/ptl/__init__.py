"""Mobile files: a zip of pickles for bytecode 4 to 8, or a flatbuffer for bytecode 9."""
