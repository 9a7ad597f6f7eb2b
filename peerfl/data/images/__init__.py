"""A folder of pictures, with a subfolder for each class."""
