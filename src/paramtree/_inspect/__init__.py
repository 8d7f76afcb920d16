"""Looking at trees: summaries, statistics, differences and the command line."""
