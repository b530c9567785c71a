"""Real blurs: the sets that `--blur` names, their tiles, and the oriented boxes that contain them."""
