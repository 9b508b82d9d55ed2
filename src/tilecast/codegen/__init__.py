"""From kernel IR to machine code."""
