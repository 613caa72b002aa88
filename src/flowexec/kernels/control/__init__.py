"""Control flow: ops that hold subgraphs."""
