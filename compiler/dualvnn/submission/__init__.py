"""The `package` command, and the code that generates instances inside a VNN-COMP submission."""
