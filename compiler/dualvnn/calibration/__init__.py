"""The `calibrate` command: instances at each image's robustness boundary, with expected results."""
