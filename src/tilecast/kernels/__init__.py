"""For each kind of loop nest, a schedule and the code that follows it."""
