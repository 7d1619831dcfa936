"""The default stopper, which reorders stages and estimates the full margin by regression."""
