"""Read images and labels from image files, directories, CSV files and NumPy arrays."""
