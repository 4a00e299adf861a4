"""One module for each subcommand of `zoo`."""
