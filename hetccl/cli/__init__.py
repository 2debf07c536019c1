"""The `hetccl` command and its subcommands: run, bench, doctor, plan and simulate."""
