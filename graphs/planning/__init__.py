"""Third stage: a graph is lowered to launches and given its memory, which makes a program."""
