"""Send and receive. Messages are matched by tag on the host, and no stream waits on a counter."""
