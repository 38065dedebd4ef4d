"""The torchless server and the `torchless` command. Its interface is HTTP and the command line, not Python."""
