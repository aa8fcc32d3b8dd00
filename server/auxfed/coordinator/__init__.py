"""The round loop, and the state that it keeps."""
