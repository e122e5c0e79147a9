"""Files that list videos and their labels."""
