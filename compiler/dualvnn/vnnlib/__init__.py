"""Reading and writing VNN-LIB."""
