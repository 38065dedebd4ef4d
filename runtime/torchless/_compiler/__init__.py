"""From a program's files to ONNX models. Slow to import and able to crash, so a server runs it in a child process."""
