"""Images and recordings, which are read as they are needed."""
