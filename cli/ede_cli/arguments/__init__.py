"""The argument declarations, one module per command. `ede_cli.app` discovers them.

Module `warm_up` declares `ede warm-up`; a module whose name starts with `_` is skipped. Each defines:

- `HELP_ORDER`, the command's sort key in `ede --help`;
- `run_command`, whose parameters are the arguments, whose docstring is the help text, and which
  returns the exit status (`None` for 0).

Every invocation imports all these modules, so `run_command` imports its implementation from
`ede_cli.commands` only when it is called.
"""
