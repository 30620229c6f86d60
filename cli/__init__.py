"""The `twostroke` command. Each subcommand imports what is slow only when it runs."""
