"""The one graph type, and the algorithms that every pass shares."""
