"""Send and receive, matched by tag on the host. No counter wait ever goes on a stream."""
