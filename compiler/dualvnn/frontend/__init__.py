"""Load recipes, networks, specs and images, and convert them to labelled samples."""
