"""A module in the forms that run without Python."""
