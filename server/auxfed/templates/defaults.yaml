# What a command without a file reads: every key has its default.
