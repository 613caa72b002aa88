"""The passes that make, rewrite, analyse and cut up a program."""
