"""All that lies between an op and the card: memory, compiling, launching and graphs."""
